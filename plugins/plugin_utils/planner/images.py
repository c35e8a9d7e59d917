"""Which image each node gets, and whether its host can run it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ...module_utils.contract.errors import listed
from ...module_utils.contract.gpus import Gpu, can_run, misfit
from ...module_utils.contract.jobs import is_active
from ...module_utils.contract.nodes import AUTO_IMAGE, POD_IMAGE, NodeRecord
from ...module_utils.contract.survey import Survey
from . import pods
from .fleet import Fleet
from .nodes import chosen_gpus
from .problems import Problems, grouped, outliers

# The oldest Linux driver for each major version of CUDA.
DRIVER_FOR_CUDA = {11: 450, 12: 525, 13: 580}
# The best first, each with the GPUs that its torch was built for. An image that has been released stays
# here, so that a fleet which runs it can keep it.
OFFICIAL = {
    "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120",
    "pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
}


class Obstacle(NamedTuple):
    text: str
    needs_driver: int | None = None  # Set if a driver of this version would remove the obstacle.

    def __str__(self) -> str:
        return self.text


class Choice(NamedTuple):
    images: dict[str, str]  # By host.
    note: str | None  # Why `auto` has chosen as it has, where that is news.


def choose(
    fleet: Fleet, surveys: Mapping[str, Survey], *, changing: Collection[str], problems: Problems
) -> Choice:
    own = dict.fromkeys(pods.among(surveys), POD_IMAGE)
    images = {name: fleet.hosts[name].settings.node_image for name in surveys} | own
    gpus = {name: chosen_gpus(fleet.hosts[name], survey) for name, survey in surveys.items()}
    for name in (name for name in changing if name not in own):
        # An image that already runs is not checked: it may hold NVIDIA's libraries for an older driver.
        is_new = images[name] not in (AUTO_IMAGE, (node := surveys[name]["node"]) and node["image"])
        if is_new and (reason := _obstacle(images[name], gpus[name])):
            problems.add(name, f"{reason}. Upgrade the driver, or choose another node_image.")
    auto = {name: survey for name, survey in surveys.items() if images[name] == AUTO_IMAGE}
    if not auto:
        return Choice(images, None)
    for name, survey in auto.items():
        if (processor := survey["system"]["architecture"]) != "x86_64":
            problems.add(name, f"there is no official image for its {processor} processor. Set node_image.")

    obstacles = {
        image: {name: reason for name in auto if (reason := _obstacle(image, gpus[name]))}
        for image in OFFICIAL
    }
    running = grouped({name: s["node"]["image"] if s["node"] else None for name, s in auto.items()})
    current = next((image for image in running if image in OFFICIAL), None)
    # Take the image that the fewest hosts cannot run, and among equals the one that already runs.
    best = min(OFFICIAL, key=lambda image: (len(obstacles[image]), image != current))
    absent = [name for name in fleet.hosts if name not in changing and (name not in surveys or name in auto)]
    is_held = absent or any(is_active(survey["job"]) for survey in auto.values())
    if obstacles[best]:
        for name, reason in obstacles[best].items():
            problems.add(name, f"{reason}. {_way_out(name, best, obstacles)}")
    elif current and best != current and is_held and not fleet.settings.node_recreate:
        when = f"with {listed(absent)} as well" if absent else "once the job has ended"
        for name, reason in obstacles[current].items():
            problems.add(name, f"{reason}. All hosts can move to {best}: provision again {when}.")
    passed_over = obstacles[current or next(iter(OFFICIAL))]
    why = next((f", because of {name}: {reason}" for name, reason in passed_over.items()), "")
    note = None if best == current else f"node_image is auto: using {best}{why}."
    return Choice(images | dict.fromkeys(auto, best), note)


def check_built_for(fleet: Fleet, surveys: Mapping[str, Survey], problems: Problems) -> None:
    """Compare the GPUs with what each node's own torch says."""
    for name, survey in surveys.items():
        architectures = survey["node"].get("architectures", []) if survey["node"] else []
        if reason := misfit(architectures, chosen_gpus(fleet.hosts[name], survey)):
            problems.add(name, reason)


def _obstacle(image: str, gpus: list[Gpu]) -> Obstacle | None:
    """An unofficial image's CUDA version is read from its name. Its GPUs are checked after the pull."""
    cuda = re.search(r"(?:cuda[:-]?|\bcu)(1[1-3])(?:\b|\d\b)", image)
    needed = DRIVER_FOR_CUDA[int(cuda[1])] if cuda else min(DRIVER_FOR_CUDA.values())
    called = image if image in OFFICIAL else "node_image"
    for gpu in gpus:
        if not can_run(OFFICIAL.get(image, "").split(), gpu["capability"]):
            return Obstacle(
                f"its {gpu['name']} has compute capability {gpu['capability']}, which {called} lacks"
            )
        if int(gpu["driver"].partition(".")[0]) < needed:
            return Obstacle(
                f"its NVIDIA driver is {gpu['driver']}, and {called} needs {needed} or later", needed
            )
    return None


def _way_out(host: str, best: str, obstacles: Mapping[str, Mapping[str, Obstacle]]) -> str:
    remedy = "Upgrade its driver" if obstacles[best][host].needs_driver else "Leave it out"
    for image, objections in obstacles.items():
        if host not in objections:
            other, reason = next(iter(objections.items()))
            return f"It could run {image}, but {other} cannot: {reason}. {remedy}, or set node_image."
    for image, objections in obstacles.items():
        if image != best and (needed := objections[host].needs_driver):
            return f"With driver {needed} it could run {image}. Upgrade its driver, or set node_image."
    return f"No other official image fits it either. {remedy}, or set node_image."


def check_packages(fleet: Fleet, surveys: Mapping[str, Survey], problems: Problems) -> None:
    """Requirements without versions give each host what was the latest on the day that it was set up."""
    nodes = _trainers_nodes(fleet, surveys)
    for alike in grouped(
        {name: (_asked_for(fleet, name, n), n["architecture"]) for name, n in nodes.items()}
    ).values():
        for odd, usual in outliers({name: nodes[name].get("packages") for name in alike}):
            own, others = (set(nodes[each[0]]["packages"].split()) for each in (odd, usual))
            problems.add(
                odd,
                f"has {listed(sorted(own - others)) or 'fewer packages'}, where {listed(usual)} has "
                f"{listed(sorted(others - own)) or 'none of that'}. Pin those versions in node_requirements.",
            )


def differences(fleet: Fleet, surveys: Mapping[str, Survey]) -> list[str]:
    """Of images that the inventory itself makes different."""
    nodes = _trainers_nodes(fleet, surveys)
    groups = grouped({name: _asked_for(fleet, name, node) for name, node in nodes.items()})
    each = "; ".join(f"{listed(hosts)}: {asked}" for asked, hosts in groups.items())
    return [f"The hosts run different images, so their ranks may not compute alike ({each})."] * (
        len(groups) > 1
    )


def _trainers_nodes(fleet: Fleet, surveys: Mapping[str, Survey]) -> dict[str, NodeRecord]:
    names = (host.name for host in fleet.trainers if host.name in surveys)
    return {name: node for name in names if (node := surveys[name]["node"])}


def _asked_for(fleet: Fleet, name: str, node: NodeRecord) -> str:
    settings = fleet.hosts[name].settings
    added = listed([*sorted(settings.node_packages), *filter(None, [settings.node_requirements])])
    return f"{node['image']} with {added}" if added else node["image"]
