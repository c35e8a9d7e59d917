"""A GPU, and which builds of torch can run on it."""

import re
from typing import Optional, TypedDict


class Gpu(TypedDict):
    index: int
    uuid: str
    name: str
    driver: str
    minor: int  # The number in its device file's name.
    capability: Optional[str]  # Such as 8.6. None where the driver is too old to tell.
    has_mig: bool  # It is cut into instances, which a node cannot use.


class GpuHealth(TypedDict):
    """A value is None where the driver does not give it."""

    uuid: str
    index: int
    use_percent: Optional[float]
    memory_used_bytes: Optional[int]
    memory_bytes: Optional[int]
    celsius: Optional[float]
    throttled: list[str]  # Why its clocks are held down.
    errors: Optional[int]  # Uncorrected ECC errors since the driver was loaded.


def can_run(architectures: list[str], capability: Optional[str]) -> bool:
    """`architectures` are those that torch was built for, such as sm_86. What is unknown is not refused."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)([a-z]?)", " ".join(architectures))
    if capability is None or not builds:
        return True
    gpu = tuple(map(int, capability.split(".")))
    for kind, major, minor, suffix in builds:
        built = (int(major), int(minor))
        # The driver compiles PTX for any later GPU. Machine code runs only within its major version.
        later_ones_too = kind == "compute" and not suffix
        if gpu == built or (suffix != "a" and gpu > built and (later_ones_too or gpu[0] == built[0])):
            return True
    return False


def misfit(architectures: list[str], gpus: list[Gpu]) -> Optional[str]:
    """Why a torch that was built for these architectures cannot use one of the GPUs."""
    for gpu in gpus:
        if not can_run(architectures, gpu["capability"]):
            return (
                f"its {gpu['name']} has compute capability {gpu['capability']}, and the torch in node_image "
                f"was built only for {', '.join(architectures)}. Choose an image that covers it, or leave "
                "the GPU out with node_gpu_devices."
            )
    return None
