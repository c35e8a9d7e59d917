"""The fleet that an inventory describes, and the mistakes that show without asking a host."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ...module_utils.contract.errors import listed
from . import recovery
from .problems import Problems, grouped, outliers, shared
from .settings import JOB_WIDE, MESH_WIDE, Settings
from .values import Endpoint

MAX_HOSTS = 2000


@dataclass(frozen=True)
class Host:
    name: str
    trains: bool
    settings: Settings

    @property
    def endpoint(self) -> Endpoint | None:
        endpoint = self.settings.mesh_endpoint
        return endpoint and endpoint._replace(port=endpoint.port or self.settings.mesh_port)

    @property
    def uses_gpus(self) -> bool:
        return self.trains and self.settings.node_gpus != 0


@dataclass(frozen=True)
class Fleet:
    hosts: dict[str, Host]  # The trainers in inventory order, then the coordinator.
    successor: str | None = None  # The host that has taken over the lead of a running job.

    @cached_property
    def trainers(self) -> list[Host]:
        return [host for host in self.hosts.values() if host.trains]

    @cached_property
    def node_ranks(self) -> dict[str, int]:
        return {host.name: rank for rank, host in enumerate(self.trainers)}

    @property
    def leader(self) -> Host:
        if self.successor in self.hosts:
            return self.hosts[self.successor]
        return next((host for host in self.hosts.values() if not host.trains), self.trainers[0])

    @property
    def settings(self) -> Settings:
        """For the settings that all hosts agree on."""
        return self.trainers[0].settings


def check(fleet: Fleet, problems: Problems) -> None:
    _check_agreement(fleet, problems)
    _check_addresses(fleet, problems)
    _check_endpoints(fleet, problems)
    if len(coordinators := [name for name, host in fleet.hosts.items() if not host.trains]) > 1:
        problems.add(coordinators, "a mesh has at most one coordinator. Keep one in the group.")
    if 0 < len(on_cpu := [host.name for host in fleet.trainers if not host.uses_gpus]) < len(fleet.trainers):
        problems.add(
            on_cpu,
            "node_gpus is 0, but other trainers use GPUs. A job is all NCCL or all Gloo; set it alike.",
        )
    for name, host in fleet.hosts.items():
        settings = host.settings
        if settings.node_gpu_devices and settings.node_gpus not in (None, len(settings.node_gpu_devices)):
            problems.add(name, "node_gpus contradicts node_gpu_devices. Set only one.")
        if (settings.node_registry_username is None) != (settings.node_registry_password is None):
            problems.add(name, "set both node_registry_username and node_registry_password, or neither.")
        if "://" in settings.node_wireguard_go and not settings.node_wireguard_go_sha256:
            problems.add(name, "node_wireguard_go is a URL, so set node_wireguard_go_sha256 as well.")
        if both := sorted(settings.job_env.keys() & settings.job_secrets.keys()):
            problems.add(name, f"{listed(both)} is in both job_env and job_secrets. Keep one.")
    entries = [name for name in ("job_script", "job_module", "job_command") if getattr(fleet.settings, name)]
    if len(entries) > 1:
        problems.add((), f"{entries[0]} and {entries[1]} are both set. Keep one.")
    for mistake in recovery.mistakes(fleet.settings, trainers=len(fleet.trainers)):
        problems.add((), mistake)


def _check_agreement(fleet: Fleet, problems: Problems) -> None:
    for variables, hosts in ((MESH_WIDE, list(fleet.hosts.values())), (JOB_WIDE, fleet.trainers)):
        for variable in variables:
            for odd, usual in outliers({host.name: repr(getattr(host.settings, variable)) for host in hosts}):
                problems.add(
                    odd, f"{variable} differs from that of {listed(usual)}. Set it once, in [all:vars]."
                )


def _check_addresses(fleet: Fleet, problems: Problems) -> None:
    subnet = fleet.settings.mesh_subnet
    if len(fleet.hosts) > subnet.num_addresses - 2:
        prefix = 32 - (len(fleet.hosts) + 1).bit_length()
        problems.add(
            (),
            f"mesh_subnet {subnet} holds {subnet.num_addresses - 2} hosts, and the inventory has "
            f"{len(fleet.hosts)}. Use a /{prefix} or a larger range.",
        )
    pinned = {name: host.settings.mesh_address for name, host in fleet.hosts.items()}
    for address, hosts in grouped(pinned).items():
        if len(hosts) > 1:
            problems.add(hosts, f"mesh_address is {address} on each. Give each its own, or unset it.")
        if not subnet.network_address < address < subnet.broadcast_address:
            problems.add(
                hosts, f"mesh_address {address} is no host's address in mesh_subnet {subnet}. Change either."
            )


def _check_endpoints(fleet: Fleet, problems: Problems) -> None:
    endpoints = {name: host.endpoint for name, host in fleet.hosts.items()}
    # Hosts that SSH reaches by different ways may share an address: behind one router, or at two sites.
    for endpoint, hosts in shared(endpoints).items():
        problems.add(
            hosts,
            f"each would be dialled at {endpoint}. List a machine only once; behind one router, give each "
            "its own mesh_endpoint or mesh_port.",
        )
    for name, dialled in endpoints.items():
        if dialled and dialled.is_loopback() and len(endpoints) > 1:
            problems.add(
                name,
                f"peers cannot dial {dialled.host}. "
                "Set mesh_endpoint to an address that they reach, or to none.",
            )
