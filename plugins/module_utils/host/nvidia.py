"""Asks NVIDIA's driver and toolkit what a host has."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from ..commands import CommandError, run, succeeds
from ..contract.gpus import Gpu, GpuHealth

FIELDS = "index,uuid,name,driver_version"
ROW = re.compile(
    r"^(\d+), (\S+), (.+?), (\d[\d.]*)(?:, (?:(\d+\.\d)|\[.*\]|N/A))?(, Enabled)?(?:, [^,\n]*)?$", re.M
)
LOST_GPU = re.compile(r"^Unable to determine the device handle.*", re.M)
HEALTH_FIELDS = (
    "index,uuid,utilization.gpu,memory.used,memory.total,temperature.gpu,clocks_throttle_reasons.active,"
    "ecc.errors.uncorrected.volatile.total"
)
# NVML's bits. The others say only that the GPU is idle, or that someone has set its clocks.
THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x60: "heat", 0x80: "power brake"}
CONTROL_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")


def gpus() -> tuple[list[Gpu], str | None]:
    """The GPUs, or why there are none."""
    if shutil.which("nvidia-smi") is None:
        return [], "nvidia-smi is not installed"
    try:
        try:
            text = _query(f"{FIELDS},compute_cap,mig.mode.current")
        except CommandError:  # Drivers before about 510 do not know the first.
            text = _query(FIELDS)
    except CommandError as error:
        return [], str(error)
    if lost := LOST_GPU.search(text):  # Going on with the others would hide that one is missing.
        return [], lost[0]
    minors: dict[str, str] = {}
    for path in Path("/proc/driver/nvidia/gpus").glob("*/information"):
        minors.update(re.findall(r"GPU UUID:\s*(\S+).*Device Minor:\s*(\d+)", path.read_text(), re.S))
    found = [
        Gpu(
            index=int(index),
            uuid=uuid,
            name=name,
            driver=driver,
            minor=int(minors.get(uuid, index)),
            capability=capability or None,
            has_mig=bool(mig),
        )
        for index, uuid, name, driver, capability, mig in ROW.findall(text)
    ]
    return found, None if found else "nvidia-smi lists no GPU"


def health() -> list[GpuHealth]:
    """Where nvidia-smi fails, `gpus` says why."""
    try:
        rows = [line.split(", ") for line in _query(HEALTH_FIELDS).splitlines()]
    except CommandError:
        return []
    return [_health(*row) for row in rows if len(row) == HEALTH_FIELDS.count(",") + 1 and row[0].isdecimal()]


def _health(index: str, uuid: str, *cells: str) -> GpuHealth:
    numbers = (re.match(r"0x[0-9A-Fa-f]+|\d+", cell) for cell in cells)
    use, used, total, celsius, reasons, errors = (int(found[0], 0) if found else None for found in numbers)
    return GpuHealth(
        uuid=uuid,
        index=int(index),
        use_percent=use,
        memory_used_bytes=used and used << 20,
        memory_bytes=total and total << 20,
        celsius=celsius,
        throttled=[reason for bits, reason in THROTTLES.items() if (reasons or 0) & bits],
        errors=errors,
    )


def toolkit_version() -> str | None:
    try:
        found = re.search(r"\d+(\.\d+)+", run("nvidia-container-cli", "--version"))
    except CommandError:
        return None
    return found[0] if found else None


def devices(minors: list[int]) -> list[str]:
    """Docker does not know of the devices that NVIDIA's hook adds, so `systemctl daemon-reload` takes
    them away again. NVIDIA's remedy is to name them to Docker as well."""
    paths = [*CONTROL_DEVICES, *(f"/dev/nvidia{minor}" for minor in minors)] if minors else []
    return [path for path in paths if Path(path).exists()]


def create_devices() -> None:
    """The driver makes its device files only at first use."""
    succeeds("nvidia-container-cli", "--load-kmods", "info")


def _query(fields: str) -> str:
    return run("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")
