"""A stand-in for CUDA. The file /job/gpuN holds the error that GPU N raises, or `crash`."""

import os
from pathlib import Path


class Ones:
    def __init__(self, side):
        self._side = side

    def __matmul__(self, other):
        return self

    def sum(self):
        return self

    def item(self):
        return self._side**3


def ones(side, _, *, device):
    fault = Path("/job", device.replace("cuda:", "gpu"))
    if not fault.exists():
        return Ones(side)
    if fault.read_text() == "crash":
        os.abort()
    raise RuntimeError(fault.read_text())
