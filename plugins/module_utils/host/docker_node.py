"""A node in a container: its image, its network and the container itself."""

from __future__ import annotations

import shutil
from dataclasses import asdict, replace
from typing import Any

from ..commands import run, succeeds
from ..contract.errors import WiretrainError
from ..contract.gpus import misfit
from ..contract.nodes import NodeRecord, NodeSpec
from ..contract.state import NODE_DATA, NODE_STATE, DataDir
from . import bridge, container, engine, image, inside, nvidia
from .container import Container
from .node import Node
from .tuning import Tuner


class DockerNode(Node):
    def converge(
        self, spec: NodeSpec, *, supervisor: bytes, login: dict[str, str], archive: str | None
    ) -> None:
        if self.check_mode and not succeeds("docker", "version"):
            self.differs("container", "absent", "running")  # Docker is not installed yet.
            return
        base = self._base_image(spec["image"], login, archive)
        layer = image.Layer(
            spec["image"], spec["packages"], spec["requirements"], spec["constraints"], spec["python"]
        )
        recipe = layer.recipe(base) if base else "of an image that is still to come"
        data = DataDir.of(self.name, spec["data_dir"])
        wanted = self._wanted(spec, f"{image.repository(self.name)}:{recipe[:16]}", data)
        found, network = self._own("container"), self._own("network")

        mtu = network and int(network["Options"].get(bridge.MTU_OPTION, 0))
        had_ipv6 = bool(network and network["EnableIPv6"])
        # IPv6 stays on once it is on: a host may lose its address briefly, and a change remakes the node.
        ipv6 = had_ipv6 or (spec["ipv6"] and engine.translates_ipv6())
        settings = (("network_mtu", mtu, spec["network_mtu"]), ("network_ipv6", had_ipv6, ipv6))
        new_network = [key for key, before, after in settings if self.differs(key, before, after)]
        tuner = Tuner(self.state, spec, self.warnings)
        present = tuner.verified(Container.observed(found)) if found else None
        wanted = tuner.tuned(wanted, present, is_busy=self.is_busy, ipv6=ipv6)
        observed = asdict(present) if present else {}
        drift = [key for key, value in asdict(wanted).items() if self.differs(key, observed.get(key), value)]
        if found and (drift or new_network):
            self.protect_job(drift or new_network, allowed=spec["recreate"])
        supervisor, shared = self.compare_files(spec, supervisor)
        is_down = self.differs("container", found["State"]["Status"] if found else "absent", "running")
        policy = self.differs("restart", found and found["HostConfig"]["RestartPolicy"]["Name"], "always")
        new_tuning = self.differs("tuning", self.state.tuning.salvage(), tuner.document)
        if self.check_mode:
            self._add_ssh(spec)
            return

        self.make_folders(data)
        self.write_files(supervisor, shared)
        if new_tuning:
            self.state.tuning.write(tuner.document)
        if drift or new_network:
            if engine.inspect("image", wanted.image) is None:
                layer.build(wanted.image, remaps_users=bool(wanted.userns))
            with tuner.installing(wanted):
                if found:
                    self._try_out(wanted, spec, ipv6=ipv6)
                    self.protect_job(drift or new_network, allowed=spec["recreate"])
                    container.remove(self.name)
            if new_network:
                if network:
                    bridge.remove(self.name)
                self._create_bridge(self.name, spec, ipv6=ipv6)
            container.start(self.name, wanted)
            image.remove_layers(self.name, keep=wanted.image)
            found = self._own("container")
        elif is_down or policy:
            run("docker", "update", "--restart=always", self.name)
            run("docker", "unpause" if found["State"]["Paused"] else "start", self.name)
        self.await_supervisor(supervisor)
        self._add_ssh(spec)
        tuner.check()
        self._record(spec, found, base, recipe, data)
        if not self.warnings:
            self.state.spec.write(spec)

    def _take_down(self) -> None:
        has_engine = shutil.which("docker") is not None
        if has_engine and self._own("container"):
            self.differs("container", "present", "absent")
            if not self.check_mode:
                container.remove(self.name)
        if has_engine and self._own("network"):
            self.differs("network", "present", "absent")
            if not self.check_mode:
                image.remove_layers(self.name)
                bridge.remove(self.name)

    def _last_words(self) -> str:
        return run("sh", "-c", 'docker logs --tail 20 "$0" 2>&1', self.name)

    def _add_ssh(self, spec: NodeSpec) -> None:
        lacks = spec.get("dials_pods") and not inside.has(self.state, "ssh")
        if lacks and self.differs("ssh", "absent", "installed") and not self.check_mode:
            inside.install(self.state, ["openssh-client"], ["openssh-clients"], is_pod=False)

    def _own(self, kind: str) -> Any:
        found = engine.inspect(kind, self.name)
        if found is None or found["Name"].lstrip("/") != self.name:  # Docker also matches an id's prefix.
            return None
        mounts = [mount["Source"] for mount in found.get("Mounts", [])]
        labels = found.get("Config", found)["Labels"] or {}
        if engine.MESH_LABEL not in labels and str(self.state.mesh) not in mounts:
            raise WiretrainError(
                f"a {kind} named {self.name} exists and is not wiretrain's. Change mesh_name."
            )
        return found

    def _base_image(self, name: str, login: dict[str, str], archive: str | None) -> Any:
        base = engine.inspect("image", name)
        if base is not None and archive is None:
            return base
        self.differs("node_image", base and "outdated", name)
        if self.check_mode:
            return None
        if archive is None:
            image.pull(name, login)
        else:
            image.load(archive)
        return engine.inspect("image", name)

    def _wanted(self, spec: NodeSpec, tag: str, data: DataDir) -> Container:
        if spec["gpus"] and not self.check_mode:
            nvidia.create_devices()
        own_mounts = [
            f"{self.state.mesh}:{NODE_STATE.mesh}:z",
            f"{self.state.control}:{NODE_STATE.control}:z",
            f"{self.state.runtime}:{NODE_STATE.runtime}:ro,z",
            f"{data.root}:{NODE_DATA.root}:z",
        ]
        return Container(
            image=tag,
            hostname=spec["hostname"],
            networks=[self.name],
            ports=[f"{spec['port']}:{spec['port']}/udp"],
            mounts=sorted(own_mounts + spec["volumes"]),
            devices=sorted(["/dev/net/tun", *nvidia.devices(spec["gpu_minors"])]),
            gpus=spec["gpus"],
            shm_bytes=spec["shm_bytes"],
            userns="host" if "userns" in engine.security_options(engine.info()) else "",
        )

    def _create_bridge(self, name: str, spec: NodeSpec, *, ipv6: bool) -> None:
        keep_clear = [spec["subnet"], *spec["keep_clear"]]
        bridge.create(name, mesh_name=self.name, mtu=spec["network_mtu"], ipv6=ipv6, keep_clear=keep_clear)

    def _try_out(self, wanted: Container, spec: NodeSpec, *, ipv6: bool) -> None:
        name = f"{self.name}.trial"  # No mesh has a dot in its name.
        succeeds("docker", "rm", "--force", "--volumes", name)  # An interrupted run may have left these.
        succeeds("docker", "network", "rm", name)
        try:
            self._create_bridge(name, spec, ipv6=ipv6)
            trial = replace(wanted, networks=[name])
            worker = inside.as_worker(self.state, spec["user"])
            software = container.try_out(trial, worker, name=name, mesh_name=self.name)
            if reason := misfit(software.get("architectures", []), spec["chosen_gpus"]):
                raise WiretrainError(reason)
            old = self.state.node.salvage()
            if spec["gpus"] and old and old["visible_gpus"] and not software["has_cuda"]:
                raise WiretrainError(
                    f"torch {software['torch']} cannot use CUDA. Choose an image that fits the driver."
                )
        except WiretrainError as error:
            raise WiretrainError(f"its node is kept, as a new one would not work: {error}") from error
        finally:
            succeeds("docker", "network", "rm", name)

    def _record(self, spec: NodeSpec, found: Any, base: Any, recipe: str, data: DataDir) -> None:
        if self.knows_software(spec, found["Id"]):
            return
        targets = {volume.split(":")[1] for volume in spec["volumes"]}
        mounts = [mount for mount in found["Mounts"] if mount["Destination"] in targets]
        record: NodeRecord = {
            **inside.software(self.state, spec["user"]),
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
        self.state.node.write(record)
