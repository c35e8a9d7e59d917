"""Brings a host's image, network, container and supervisor to the desired state."""

from __future__ import annotations

import hashlib
import shutil
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..commands import run, succeeds
from ..contract import queue_entries
from ..contract.errors import WiretrainError
from ..contract.files import digest_of, write_atomically
from ..contract.gpus import misfit
from ..contract.jobs import JobRecord, is_active
from ..contract.nodes import Login, NodeRecord, NodeSpec
from ..contract.state import NODE_DATA, NODE_STATE, DataDir, StateDir
from . import bridge, container, engine, image, nvidia, proxies, supervisor_client
from .container import Container
from .tuning import Tuner

START_SECONDS = 60


class Node:
    def __init__(self, state: StateDir, *, check_mode: bool) -> None:
        self.before: dict[str, object] = {}
        self.after: dict[str, object] = {}
        self.warnings: list[str] = []
        self._state, self._name, self._check_mode = state, state.root.name, check_mode

    def converge(
        self, spec: NodeSpec, *, supervisor: bytes, login: dict[str, str], archive: str | None
    ) -> None:
        if self._check_mode and not succeeds("docker", "version"):
            self._differs("container", "absent", "running")  # Docker is not installed yet.
            return
        base = self._base_image(spec["image"], login, archive)
        layer = image.Layer(
            spec["image"], spec["packages"], spec["requirements"], spec["constraints"], spec["python"]
        )
        recipe = layer.recipe(base) if base else "of an image that is still to come"
        data = DataDir.of(self._name, spec["data_dir"])
        wanted = self._wanted(spec, f"{image.repository(self._name)}:{recipe[:16]}", data)
        found, network = self._own("container"), self._own("network")

        mtu = network and int(network["Options"].get(bridge.MTU_OPTION, 0))
        had_ipv6 = bool(network and network["EnableIPv6"])
        # IPv6 stays on once it is on: a host may lose its address briefly, and a change remakes the node.
        ipv6 = had_ipv6 or (spec["ipv6"] and engine.translates_ipv6())
        settings = (("network_mtu", mtu, spec["network_mtu"]), ("network_ipv6", had_ipv6, ipv6))
        new_network = [key for key, before, after in settings if self._differs(key, before, after)]
        tuner = Tuner(self._state, spec, self.warnings)
        present = tuner.verified(Container.observed(found)) if found else None
        wanted = tuner.tuned(wanted, present, is_busy=self._is_busy, ipv6=ipv6)
        observed = asdict(present) if present else {}
        drift = [key for key, value in asdict(wanted).items() if self._differs(key, observed.get(key), value)]
        if found and (drift or new_network):
            self._protect_job(drift or new_network, allowed=spec["recreate"])
        stored = self._state.supervisor.read_bytes() if self._state.supervisor.exists() else None
        if stored and stored != supervisor and (job := job_that_pins_release(self._state)):
            self.warnings.append(
                f"it keeps another release's supervisor for the job '{job}'. Provision again after the job."
            )
            supervisor = stored
        new_code = self._differs("supervisor", stored and _digest(stored), _digest(supervisor))
        is_down = self._differs("container", found["State"]["Status"] if found else "absent", "running")
        policy = self._differs("restart", found and found["HostConfig"]["RestartPolicy"]["Name"], "always")
        new_tuning = self._differs("tuning", self._state.tuning.salvage(), tuner.document)
        shared = Login(groups=spec["groups"], proxies=proxies.for_workers(spec["subnet"]))
        stored_login = self._state.login.salvage()
        self._differs("login", _shown(stored_login), _shown(shared))
        if self._check_mode:
            record = self._state.node.salvage()
            self._differs("user", record and record["user"], spec["user"])
            return

        self._make_folders(data)
        self._state.spec.delete()
        if new_tuning:
            self._state.tuning.write(tuner.document)
        if shared != stored_login:
            self._state.login.write(shared)
        if new_code:
            write_atomically(self._state.supervisor, supervisor, mode=0o644)
        if drift or new_network:
            if engine.inspect("image", wanted.image) is None:
                layer.build(wanted.image, remaps_users=bool(wanted.userns))
            with tuner.installing(wanted):
                if found:
                    self._try_out(wanted, spec, ipv6=ipv6)
                    self._protect_job(drift or new_network, allowed=spec["recreate"])
                    container.remove(self._name)
            if new_network:
                if network:
                    bridge.remove(self._name)
                self._create_bridge(self._name, spec, ipv6=ipv6)
            container.start(self._name, wanted)
            image.remove_layers(self._name, keep=wanted.image)
            found = self._own("container")
        elif is_down or policy:
            run("docker", "update", "--restart=always", self._name)
            run("docker", "unpause" if found["State"]["Paused"] else "start", self._name)
        self._await_supervisor(_digest(supervisor))
        tuner.check()
        self._record(spec, found, base, recipe, data)
        if not self.warnings:
            self._state.spec.write(spec)

    def remove(self, *, data_dir: str | None, purge: bool) -> None:
        record = self._state.node.salvage()
        data = Path(record["data_dir"]) if record else DataDir.of(self._name, data_dir).root
        has_engine = shutil.which("docker") is not None
        if has_engine and self._own("container"):
            self._differs("container", "present", "absent")
            if not self._check_mode:
                container.remove(self._name)
        if has_engine and self._own("network"):
            self._differs("network", "present", "absent")
            if not self._check_mode:
                image.remove_layers(self._name)
                bridge.remove(self._name)
        for path in (
            self._state.control,
            self._state.runtime,
            self._state.port_forwards,
            *([data] if purge else []),
        ):
            if path.exists() and self._differs(str(path), "present", "absent") and not self._check_mode:
                shutil.rmtree(path)
        if not self._check_mode:
            self._state.node.delete()
            self._state.spec.delete()

    def _differs(self, key: str, before: object, after: object) -> bool:
        if before != after:
            self.before[key], self.after[key] = before, after
        return before != after

    def _own(self, kind: str) -> Any:
        found = engine.inspect(kind, self._name)
        if found is None or found["Name"].lstrip("/") != self._name:  # Docker also matches an id's prefix.
            return None
        mounts = [mount["Source"] for mount in found.get("Mounts", [])]
        labels = found.get("Config", found)["Labels"] or {}
        if engine.MESH_LABEL not in labels and str(self._state.mesh) not in mounts:
            raise WiretrainError(
                f"a {kind} named {self._name} exists and is not wiretrain's. Change mesh_name."
            )
        return found

    def _base_image(self, name: str, login: dict[str, str], archive: str | None) -> Any:
        base = engine.inspect("image", name)
        if base is not None and archive is None:
            return base
        self._differs("node_image", base and "outdated", name)
        if self._check_mode:
            return None
        if archive is None:
            image.pull(name, login)
        else:
            image.load(archive)
        return engine.inspect("image", name)

    def _wanted(self, spec: NodeSpec, tag: str, data: DataDir) -> Container:
        if spec["gpus"] and not self._check_mode:
            nvidia.create_devices()
        own_mounts = [
            f"{self._state.mesh}:{NODE_STATE.mesh}:z",
            f"{self._state.control}:{NODE_STATE.control}:z",
            f"{self._state.runtime}:{NODE_STATE.runtime}:ro,z",
            f"{data.root}:{NODE_DATA.root}:z",
        ]
        return Container(
            image=tag,
            hostname=spec["hostname"],
            networks=[self._name],
            ports=[f"{spec['port']}:{spec['port']}/udp"],
            mounts=sorted(own_mounts + spec["volumes"]),
            devices=sorted(["/dev/net/tun", *nvidia.devices(spec["gpu_minors"])]),
            gpus=spec["gpus"],
            shm_bytes=spec["shm_bytes"],
            userns="host" if "userns" in engine.security_options(engine.info()) else "",
        )

    def _running_job(self) -> JobRecord | None:
        job = supervisor_client.current_job(self._state, supervisor_client.status(self._state))
        return job if is_active(job) else None

    def _is_busy(self) -> bool:
        return bool(self._running_job() or queue_entries.held(self._state))

    def _protect_job(self, changes: list[str], *, allowed: bool) -> None:
        if not allowed and (job := self._running_job()):
            raise WiretrainError(
                f"changing {', '.join(changes)} needs a new container, which would end the running job "
                f"'{job['name']}'. Stop the job first, or set node_recreate=true."
            )
        if not allowed and (queued := queue_entries.held(self._state)):
            raise WiretrainError(
                f"changing {', '.join(changes)} would change what the queued job "
                f"'{queued[0]['order']['launch']['name']}' runs in. "
                "Stop the job first, or set node_recreate=true."
            )

    def _make_folders(self, data: DataDir) -> None:
        # Workers must be able to enter these. The parent folder keeps the host's other users out.
        data.root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder, mode in ((self._state.control, 0o700), (self._state.runtime, 0o755), (data.root, 0o755)):
            folder.mkdir(exist_ok=True)
            folder.chmod(mode)

    def _create_bridge(self, name: str, spec: NodeSpec, *, ipv6: bool) -> None:
        keep_clear = [spec["subnet"], *spec["keep_clear"]]
        bridge.create(name, mesh_name=self._name, mtu=spec["network_mtu"], ipv6=ipv6, keep_clear=keep_clear)

    def _try_out(self, wanted: Container, spec: NodeSpec, *, ipv6: bool) -> None:
        name = f"{self._name}.trial"  # No mesh has a dot in its name.
        succeeds("docker", "rm", "--force", "--volumes", name)  # An interrupted run may have left these.
        succeeds("docker", "network", "rm", name)
        try:
            self._create_bridge(name, spec, ipv6=ipv6)
            trial = replace(wanted, networks=[name])
            worker = container.as_worker(self._state, spec["user"])
            software = container.try_out(trial, worker, name=name, mesh_name=self._name)
            if reason := misfit(software.get("architectures", []), spec["chosen_gpus"]):
                raise WiretrainError(reason)
            old = self._state.node.salvage()
            if spec["gpus"] and old and old["visible_gpus"] and not software["has_cuda"]:
                raise WiretrainError(
                    f"torch {software['torch']} cannot use CUDA. Choose an image that fits the driver."
                )
        except WiretrainError as error:
            raise WiretrainError(f"its node is kept, as a new one would not work: {error}") from error
        finally:
            succeeds("docker", "network", "rm", name)

    def _await_supervisor(self, version: str) -> None:
        """An idle supervisor restarts itself into the stored code. The next launch needs that done."""
        status = supervisor_client.wait_for(
            self._state,
            lambda status: status["version"] == version or is_active(status["job"]),
            seconds=START_SECONDS,
        )
        if status is None:
            said = run("sh", "-c", 'docker logs --tail 20 "$0" 2>&1', self._name)
            raise WiretrainError(f"the supervisor did not start in {START_SECONDS} s. It said:\n{said}")
        status = supervisor_client.status(self._state, reconcile=True) or status
        if status["tunnel"]["error"]:
            raise WiretrainError(f"the tunnel is down: {status['tunnel']['error']}")

    def _record(self, spec: NodeSpec, found: Any, base: Any, recipe: str, data: DataDir) -> None:
        old = self._state.node.salvage()
        is_known = old and (old["container"], old["user"]) == (found["Id"], spec["user"])
        # Ask torch again if it missed a GPU last time, as the driver may have been repaired since.
        if old and is_known and old["visible_gpus"] >= old["gpus"]:
            return
        self._differs("user", old and old["user"], spec["user"])
        self._differs("container_id", old and old["container"], found["Id"])
        targets = {volume.split(":")[1] for volume in spec["volumes"]}
        mounts = [mount for mount in found["Mounts"] if mount["Destination"] in targets]
        record: NodeRecord = {
            **container.software(self._state, spec["user"]),
            "container": found["Id"],
            "image": spec["image"],
            "image_digest": engine.image_digest(base),
            "recipe": recipe,
            "architecture": base["Architecture"],
            "user": spec["user"],
            "data_dir": str(data.root),
            "gpus": len(spec["gpu_minors"]),
            "mounts": [mount["Destination"] for mount in mounts],
            "writable_mounts": [mount["Destination"] for mount in mounts if mount["RW"]],
            "memlock": container.has_unlimited_memlock(found),
        }
        self._state.node.write(record)


def job_that_pins_release(state: StateDir) -> str | None:
    """The name of a job that needs the stored supervisor, because all nodes of a job must run one release."""
    if not zipfile.is_zipfile(state.supervisor):
        return None
    # The queue is read first, so that a launch that moves from there to the order meanwhile is not missed.
    if queued := queue_entries.held(state):
        return queued[0]["order"]["launch"]["name"]
    if (order := state.order.salvage()) is None:
        return None
    launch, status, stop = order["launch"], supervisor_client.status(state), state.stop.salvage()
    if status is None and stop and stop["launch"] == launch["id"]:
        return None  # Otherwise a supervisor that cannot start could never be replaced.
    # A node that is down rejoins its launch when it starts, so its stored record counts.
    job = status["job"] if status else state.job.salvage()
    has_ended = job is not None and job["launch"] == launch["id"] and not is_active(job)
    return None if has_ended else launch["name"]


def spec_that_holds(state: StateDir) -> str | None:
    """The digest of the node's last spec, if converging to it again would change nothing."""
    spec, record, node = state.spec.salvage(), state.node.salvage(), Node(state, check_mode=True)
    if spec is None or record is None or record["visible_gpus"] < record["gpus"]:
        return None
    try:
        node.converge(spec, supervisor=state.supervisor.read_bytes(), login={}, archive=None)
    except (WiretrainError, OSError):  # Provisioning then runs, and reports the error.
        return None
    return None if node.after or node.warnings else digest_of(spec)


def _shown(login: Login | None) -> object:
    """For the diff, which must not show a proxy's password."""
    return login and {**login, "proxies": login["proxies"] and digest_of(login["proxies"])[:4]}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
