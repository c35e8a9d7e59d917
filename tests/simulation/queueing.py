"""Schedules of the queue: real schedulers and holders, on stand-in nodes that crash and lose messages."""

import math
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from random import Random

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract import world
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.queue_entries import id_of
from wiretrain_node.queue.holder import Holder
from wiretrain_node.queue.scheduler import Scheduler

from .checks import require
from .timeline import Timeline

TROUBLE_SECONDS, DEADLINE_SECONDS, JOIN_SECONDS = 60, 600, 25


class Crashed(BaseException):
    pass


class StandInNode:
    def __init__(self, name, fleet):
        self.host, self._fleet = name, fleet
        self.held, self.begun, self.order = {}, set(), None  # On its disk.
        self.boot()

    def boot(self):
        self.is_up, self.holder, self.scheduler = True, Holder(self), Scheduler(self)
        self._tick(self.scheduler)

    def crash(self, seconds):
        if self.is_up:
            self._fleet.timeline.note(self.host, f"FAULT down for {seconds:.0f} s")
            self.is_up = self.scheduler = False
            self._fleet.timeline.after(seconds, self.boot)

    def _tick(self, scheduler):
        if scheduler is self.scheduler:
            with suppress(Crashed):
                scheduler.step()
                self.holder.tidy()
            self._fleet.timeline.after(self._fleet.random.uniform(1, 1.2), self._tick, scheduler)

    def now(self):
        return self._fleet.timeline.now

    def entries(self):
        return [{**self.held[launch]} for launch in sorted(self.held)]

    def update(self, entry):
        if is_held := id_of(entry) in self.held:
            self.held[id_of(entry)] = deepcopy(entry)
        return is_held

    def delete(self, launch):
        self.held.pop(launch, None)

    def tenant(self):
        return self.order and {**self.order, "launch": self.order["id"]}

    def has_begun(self, launch):
        return launch["id"] in self.begun

    def start(self, order, secrets):
        launch = order["launch"]
        if self.order or launch["id"] not in self.held:
            return False
        require(secrets == {"of": launch["id"]}, "a job gets another's secrets", launch["id"])
        self.order = launch
        self.begun.add(launch["id"])
        self._fleet.starts(self.host, launch)
        return True

    def members(self):
        return {name: name for name in self._fleet.nodes}

    def ask(self, addresses, call, request):
        fleet, answers = self._fleet, {}
        for host in addresses:
            if fleet.happens(fleet.crashes):  # Between two of its own calls.
                self.crash(fleet.random.uniform(1, 20))
                raise Crashed
            if fleet.happens(fleet.losses):
                fleet.timeline.after(fleet.random.uniform(0, 5), fleet.nodes[host].answer, call, request)
            elif (answer := fleet.nodes[host].answer(call, request)) and not fleet.happens(fleet.losses):
                answers[host] = answer
        return answers

    def answer(self, call, request):
        if not self.is_up:
            return None
        handlers = {"claim": self.holder.offer, "begin": self.holder.begin, "kept": self.scheduler.kept}
        return handlers.get(call.op, lambda _: {"runs": []})(request)


class QueueSchedule:
    def __init__(self, seed, *, trace=None):
        self.random = random = Random(seed)
        self.timeline, self.seen = Timeline(trace), Counter()
        self.losses, self.crashes = random.choice((0, 0, 0.05, 0.2)), random.choice((0, 0, 0.01))
        self.nodes = {}
        self.nodes.update({name: StandInNode(name, self) for name in "abcde"[: random.randint(2, 5)]})
        self._requests, self._runs, self._present = {}, {}, {}
        self._withdrawn, self._dead = set(), set()

    def happens(self, chance):
        return chance and self.timeline.now < TROUBLE_SECONDS and self.random.random() < chance

    def play(self):
        random, timeline = self.random, self.timeline
        for number, at in enumerate(sorted(random.uniform(0, 30) for _ in range(random.randint(2, 6)))):
            timeline.after(at, self._submit, number + 1)
        self._is_calm = not (self.losses or self.crashes or random.random() < 0.6)
        for _ in range(0 if self._is_calm else random.randint(1, 3)):
            timeline.after(random.uniform(0, TROUBLE_SECONDS), self._strike)
        while timeline.now < TROUBLE_SECONDS or self._unserved() or self._is_untidy():
            require(timeline.now < DEADLINE_SECONDS, "a job waits for ever", self._unserved() or "an entry")
            until = timeline.now + 5
            while timeline.now < until:
                timeline.advance()
        return self.seen

    def starts(self, host, launch):
        name = launch["id"]
        self.timeline.note(host, f"starts {name} on {list(launch['nodes'])}")
        require(self._runs.setdefault(name, launch) == launch, "a job starts twice", name)
        require(host not in self._present.setdefault(name, set()), "a job starts twice", name)
        self._present[name].add(host)
        if host == launch["leader"]:
            self.seen["started"] += 1
            self.timeline.after(JOIN_SECONDS, self._end, launch, True)
            if self._is_calm:
                wanted = (each for each in self._requests if each < name and each not in self._runs)
                passed = [
                    each for each in wanted if set(self._requests[each]["hosts"]) & launch["nodes"].keys()
                ]
                require(not passed, "a job overtakes another", f"{name} before {passed}")
        if self._present[name] == launch["nodes"].keys():
            self.seen["ran"] += 1
            self.timeline.after(self.random.uniform(1, 15), self._end, launch, False)

    def _end(self, launch, gives_up):
        is_whole = self._present[launch["id"]] == launch["nodes"].keys()
        require(is_whole or not self._is_calm, "a host is given twice", launch["id"])
        for node in self.nodes.values():
            if node.order and node.order["id"] == launch["id"] and not (gives_up and is_whole):
                node.order = None

    def _submit(self, number):
        random, up = self.random, [name for name, node in self.nodes.items() if node.is_up]
        hosts = sorted(random.sample(up, random.randint(1, len(up)))) if up else []
        count, name = random.choice((None, random.randint(1, len(hosts) or 1))), f"{number:04d}"
        resources = {"hosts": hosts, "count": count, "kinds": dict.fromkeys(hosts, "gpu")}
        resources |= {"costs": {}, "unknown_cost": 0, "favoured": []}
        nodes = {h: {"address": h, "node_rank": rank, "procs": 1} for rank, h in enumerate(hosts)}
        for host in hosts:
            launch = {"id": name, "name": name, "number": number, "leader": hosts[0], "min_nodes": None}
            launch |= {"nodes": world.seat(nodes, nodes), "checkpoint_dir": None}
            launch |= {"identity": name, "resume": "auto"}
            entry = {"order": {"launch": launch}, "secrets": {"of": name}, "wish": resources}
            self.nodes[host].held[name] = entry | {"round": 0, "chosen": None}
            self._requests[name] = resources
        self.timeline.note("user", f"queues {name} for {count or 'all'} of {hosts}")

    def _strike(self):
        random = self.random
        node, kind = random.choice(list(self.nodes.values())), random.choice(("crash", "die", "withdraw"))
        if (
            kind == "withdraw" and node.is_up and (own := node.scheduler._own())
        ):  # It reaches only the scheduler.
            self._withdrawn.add(id_of(own[0]))
            node.delete(id_of(own[0]))
        elif kind == "die" and node.is_up and len(self._dead) + 1 < len(self.nodes):
            self._dead.add(node.host)
            self.seen["dead"] += 1
            node.crash(math.inf)
        else:
            node.crash(random.uniform(1, 50))

    def _unserved(self):
        """Those whose scheduler and hosts are there. One that a dead host was to lead may have run."""
        return [
            name
            for name, resources in self._requests.items()
            if name not in (*self._runs, *self._withdrawn)
            and resources["hosts"][0] not in self._dead
            and len(set(resources["hosts"]) - self._dead) >= (resources["count"] or len(resources["hosts"]))
            and (self.nodes[resources["hosts"][0]].held[name]["chosen"] or {}).get("leader") not in self._dead
        ]

    def _is_untidy(self):
        return not self._dead and any(node.held for node in self.nodes.values())
