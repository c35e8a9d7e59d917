"""One folder's lab."""

import logging
import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from . import cache, images, private_engine
from .credentials import Credentials
from .engine import LABEL, Engine
from .errors import LabError
from .host import Host
from .inventory import render_inventory
from .machine import Place
from .network import create_network, find_network
from .pod import Pod
from .recipes import NODE
from .services import Services
from .site import Site
from .waiting import in_parallel
from .wiring import Wiring, wire

log = logging.getLogger(__name__)

DEFAULT_HOSTS = 3
MAX_HOSTS = 150
HOST_OFFSET = 100  # node1 is at .101, which leaves the low addresses to the lab's other machines.
MAX_PODS = 7  # They lie between the services, at .2, and the spare addresses.


class Lab:
    """The lab of a folder. Its state is in the engine and in `.lab/`, so any instance can take it over."""

    def __init__(self, folder: Path | str, *, shared: Iterable[Path] = ()) -> None:
        """`shared` are devices and folders of this machine, which each host gets at the same path."""
        if sys.platform != "linux":
            raise LabError("The lab needs Linux, where this machine can reach containers at their addresses.")
        self.folder = Path(folder).resolve()
        self.name = f"wiretrain-lab-{cache.digest(str(self.folder))}"
        self.node_image = NODE.tag
        self._shared = tuple(shared)
        self._state = self.folder / ".lab"
        self._label = f"{LABEL}={self.folder}"
        self.inventory = self._state / "inventory"
        self.credentials = Credentials(self._state)

    @cached_property
    def engine(self) -> Engine:
        """The outer engine, in which the hosts are containers. It is started if need be."""
        return private_engine.ensure_engine()

    @property
    def services(self) -> Services:
        place = self._place()
        return Services(place, "services", place.resolver)

    @property
    def hosts(self) -> list[Host]:
        """All hosts in inventory order, running or not."""
        return self._hosts(self._size())

    @property
    def pods(self) -> list[Pod]:
        return self._pods(self._size("pod"))

    def host(self, name: str) -> Host:
        for host in self.hosts:
            if host.name == name:
                return host
        raise LabError(f"The lab in {self.folder} has no host named {name}.")

    def up(self, hosts: int = DEFAULT_HOSTS, pods: int = 0) -> None:
        """Have at least this many hosts and pods running, and write the inventory. Hosts keep their disks."""
        if not 0 <= pods <= MAX_PODS:
            raise LabError(f"A lab has up to {MAX_PODS} pods, not {pods}.")
        if not (0 if pods else 1) <= hosts <= MAX_HOSTS:
            raise LabError(f"A lab has from 1 to {MAX_HOSTS} hosts, not {hosts}.")
        with cache.locked(self.name):
            self.engine = private_engine.ensure_engine()
            images.build(self.engine)
            self._state.mkdir(parents=True, exist_ok=True)
            self.credentials.ensure_key()
            if not find_network(self.engine, self.name):
                create_network(self.engine, self.name, self._label)

            services, fleet = self.services, self._hosts(max(hosts, self._size()))
            rented = self._pods(max(pods, self._size("pod")))
            log.info("Starting %s", ", ".join(machine.name for machine in (*fleet, *rented)))
            in_parallel(machine.ensure for machine in (services, *fleet))
            services.set_names({machine.fqdn: machine.address for machine in (services, *fleet)})
            in_parallel(pod.ensure for pod in rented)  # They install from the services.
            self.write_inventory()

    def write_inventory(self) -> None:
        """Again after a pod's reset, which changes its port."""
        addresses = {host.name: host.address for host in self.hosts}
        pods = {pod.name: (pod.address, pod.ssh_port) for pod in self.pods}
        go = self.services.wireguard_go()
        self.inventory.write_text(render_inventory(addresses, self.credentials, self.node_image, go, pods))

    def wired(self, **sites: Site) -> AbstractContextManager[Wiring]:
        """Put hosts behind routers, one for each site, until the block ends."""
        return wire(self._place(), self.credentials, self.hosts, sites)

    def down(self) -> None:
        """Delete the hosts and `.lab/`. The images stay, so that the next start is quick."""
        with cache.locked(self.name):
            # A private engine that is not running clears its labs away when it next starts.
            if engine := private_engine.running_engine():
                engine.remove(self._label)
            if self._state.exists():
                shutil.rmtree(self._state)

    def purge(self) -> None:
        """Delete this lab, then what all labs share: the images, the cache and the private engine."""
        self.down()
        if engine := private_engine.running_engine():
            folders = set(engine.containers(LABEL, f'{{{{.Label "{LABEL}"}}}}'))
            if in_use := sorted(folder for folder in folders if Path(folder, ".lab").exists()):
                raise LabError(f"Other labs use the images. First run `lab down` in {', '.join(in_use)}.")
            engine.remove(LABEL)
            if engine != private_engine.ENGINE:
                images.remove(engine)
        private_engine.purge()
        cache.clear()

    def _place(self) -> Place:
        network = find_network(self.engine, self.name)
        if not network:
            raise LabError(f"No lab is up in {self.folder}. Run `wiretrain lab up` there.")
        return Place(self.engine, network, self._label)

    def _size(self, kind: str = "node") -> int:
        names = "\n".join(self.engine.containers(self._label, "{{.Names}}"))
        return max(map(int, re.findall(rf"^{self.name}-{kind}(\d+)$", names, re.MULTILINE)), default=0)

    def _pods(self, count: int) -> list[Pod]:
        place = self._place()
        return [
            Pod(place, f"pod{number}", place.network.address(2 + number), self.credentials)
            for number in range(1, count + 1)
        ]

    def _hosts(self, count: int) -> list[Host]:
        place = self._place()
        return [
            Host(
                place,
                f"node{number}",
                place.network.address(HOST_OFFSET + number),
                self.credentials,
                self._shared,
            )
            for number in range(1, count + 1)
        ]
