"""Lends this machine's first GPU to all hosts of a lab. Without one, they get the same torch for CPUs.

NVIDIA's toolkit is a stand-in here: the devices come through --device, and the driver through a volume.
"""

import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from wiretrain_lab import Lab, wheels

from ..fleet.standins.hosts import HERE as STAND_INS

IMAGE = "borrowed/node:1"
DRIVER = re.compile(r"(lib(?:cuda|nvidia-[\w-]+)\.so\S*) .* => (\S+)")
HAS_GPU = Path("/dev/nvidiactl").exists()


@contextmanager
def lab_with_gpu(folder):
    """Yield the lab, and its hosts' variables."""
    torch, driver = wheels.torch(cuda=HAS_GPU), folder / "driver"
    driver.mkdir()
    for name, path in DRIVER.findall(subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)):
        if not (driver / name).exists():  # A 32-bit build comes later in the list.
            shutil.copy(path, driver / name)
    lab = Lab(folder, shared=[torch, driver, *filter(Path.is_char_device, Path("/dev").glob("nvidia*"))])
    try:
        lab.up(hosts=2)
        for host in lab.hosts:
            recipe = f"FROM {lab.node_image}\nENV PYTHONPATH=/opt/torch LD_LIBRARY_PATH=/opt/driver"
            host.run(f"docker build --tag={IMAGE} -", input=recipe)
            host.run(f"echo {driver} >/etc/ld.so.conf.d/nvidia.conf && ldconfig")
            for tool in ("nvidia-container-cli", "nvidia-container-runtime-hook"):
                host.put(f"/usr/bin/{tool}", (STAND_INS / "nvidia" / tool).read_bytes(), 0o755)
            if HAS_GPU:
                host.put("/usr/bin/nvidia-smi", Path(shutil.which("nvidia-smi")).read_bytes(), 0o755)
            host.restart_engine()  # It looks for the hook as it starts.
        volumes = [f"{torch}:/opt/torch:ro", f"{driver}:/opt/driver:ro"]
        yield lab, {"node_image": IMAGE, "node_volumes": volumes, "node_gpus": int(HAS_GPU)}
    finally:
        lab.down()
