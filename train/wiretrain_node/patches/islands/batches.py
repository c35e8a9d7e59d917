"""A digest of what the model reads in its first steps, by which islands with the same data are found out."""

from __future__ import annotations

import os
import zlib

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from wiretrain_torch.weights import checksum

STEPS, TENSORS_A_STEP = 5, 8


class FirstBatches:
    """Of a step's inputs, it takes the integers and the first floats. Later ones differ from GPU to GPU."""

    def __init__(self) -> None:
        self.digest: str | None = None
        self._sums: list[list[int]] = []
        self._has_floats, self._is_done = False, os.environ.get("WIRETRAIN_SAME_BATCHES") == "1"
        self._hook: RemovableHandle | None = None

    def end_step(self) -> None:
        if self._is_done:
            return
        self._hook = self._hook or register_module_forward_pre_hook(self._note)
        if len(self._sums) < STEPS:
            self._sums.append([])
            self._has_floats = False
        else:
            self._hook.remove()
            self._is_done = True
            self.digest = str(zlib.crc32(repr(self._sums).encode())) if any(self._sums) else None

    def _note(self, _: object, arguments: tuple[object, ...]) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        for each in arguments:
            is_input = type(each) is Tensor and each.layout == torch.strided and not each.requires_grad
            if is_input and isinstance(each, Tensor) and len(self._sums[-1]) < TENSORS_A_STEP:
                if not (each.is_floating_point() and self._has_floats):
                    self._sums[-1].append(checksum(each))
                self._has_floats |= each.is_floating_point()
