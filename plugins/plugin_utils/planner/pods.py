"""What holds only for pods: hosts that are containers themselves, and that peers reach over SSH."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping

from ...module_utils.contract.errors import listed
from ...module_utils.contract.mesh import KeyKind, Table, is_pod
from ...module_utils.contract.pods import TAKEN
from ...module_utils.contract.survey import Survey
from . import wording
from .fleet import Fleet, Host
from .problems import Problems
from .values import Endpoint

MOST_MEMBERS = 128  # Each of them keeps a login to each pod.
FOR_CONTAINERS = (
    *("node_image", "node_image_source", "node_registry_username", "node_volumes", "node_shm_size"),
    *("node_sysctls", "node_congestion_control", "node_wireguard_go", "node_wireguard_go_ipv6"),
    *("node_wireguard_go_batch", "mesh_port", "mesh_relay", "mesh_ipv6", "mesh_mtu", "job_rendezvous"),
)
REMEDIES = {
    "Host key verification failed": "Another sshd answers there. If it was reset, correct its ansible_port.",
    "Permission denied": (
        "Its sshd must let the account wiretrain-peers log in with the keys in its home: look at AllowUsers "
        "and AuthorizedKeysFile."
    ),
    "forwarding failed|prohibited": "Its sshd must allow forwarding: set AllowTcpForwarding to yes.",
    "cannot run ssh": "Install OpenSSH's client.",
    "": "Set its mesh_endpoint to an address and port at which the other hosts reach its sshd.",
}


def among(surveys: Mapping[str, Survey], hosts: Collection[str] | None = None) -> list[str]:
    return [name for name, survey in surveys.items() if survey["pod"] and (hosts is None or name in hosts)]


def are_in(table: Table, surveys: Mapping[str, Survey]) -> bool:
    return bool(among(surveys)) or any(map(is_pod, table["members"].values()))


def endpoint(host: Host, survey: Survey) -> Endpoint | None:
    """Of its sshd. The port is the one that SSH connects to, unless mesh_endpoint names one."""
    given, pod = host.settings.mesh_endpoint, survey["pod"]
    return given and given._replace(port=given.port or (pod and pod["ssh_port"]) or 22)


def missing_keys(survey: Survey, *, has_pods: bool) -> list[KeyKind]:
    missing: list[KeyKind] = ["ssh"] if has_pods and not survey["ssh_keys"] else []
    return missing if survey["pod"] or survey["public_key"] else [*missing, "wireguard"]


def check(fleet: Fleet, name: str, survey: Survey) -> list[str]:
    host, pod, found = fleet.hosts[name], survey["pod"], []
    if host.settings.node_runtime not in ("auto", "direct" if pod else "docker"):
        found.append(
            f"node_runtime is {host.settings.node_runtime}, and its node was made with the other. "
            f"First run {wording.verb('teardown')} with --limit on it."
        )
    if pod and pod["is_taken"]:
        found.append(TAKEN)
    if pod and len(fleet.hosts) > 1:
        if not pod["host_keys"]:
            found.append("its peers need OpenSSH's sshd there, and /etc/ssh has no host key. Install that.")
        if host.endpoint is None:
            found.append("mesh_endpoint is none, but a pod is reached only through its sshd. Unset it.")
        if len(fleet.hosts) > MOST_MEMBERS:
            found.append(f"a mesh with a pod holds up to {MOST_MEMBERS} hosts. Give the pods their own.")
    return found


def notes(fleet: Fleet, surveys: Mapping[str, Survey], is_set: Callable[[str, str], bool]) -> list[str]:
    found = Problems()
    for name, pod in ((name, pod) for name, survey in surveys.items() if (pod := survey["pod"])):
        if unused := [variable for variable in FOR_CONTAINERS if is_set(name, variable)]:
            found.add(name, f"a pod runs no container and no tunnel, so it ignores {', '.join(unused)}.")
        if pod["volume"] and not fleet.hosts[name].settings.node_data_dir:
            found.add(
                name,
                f"a reset wipes a pod's disk, with its results. node_data_dir={pod['volume']} keeps them on "
                "its volume.",
            )
    return found.lines()


def check_world(fleet: Fleet, surveys: Mapping[str, Survey], problems: Problems) -> None:
    """`fleet` has the hosts of the job, or those among which a queued one chooses."""
    settings, found = fleet.settings, among(surveys, fleet.hosts)
    if found and len(fleet.hosts) > 1 and settings.job_hosts != 1 and not settings.job_islands:
        problems.add(
            found,
            "a pod cannot be in one torchrun world with other hosts, as NCCL and Gloo cannot reach it. "
            f"To train on {listed(fleet.hosts)} as islands, {wording.same_command_as('job_islands=true')}. "
            f"For one pod alone, {wording.same_command_with(found[0])}.",
        )


def explain(name: str, peer: str, errors: Mapping[str, str], *, waited: int) -> str:
    """`errors` has what ssh has said, by the pod that it dialled."""
    if not errors:
        return f"{peer} has not answered over SSH in {waited} s. Run {wording.verb('provision')}."
    pod, error = next(iter(errors.items()))
    remedy = next(text for words, text in REMEDIES.items() if re.search(words, error))
    return f"no link to {peer}, as {peer if pod == name else name} cannot log in to {pod}: {error} {remedy}"
