"""A digest of what the model reads in its first steps, by which islands with the same data are found out."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from wiretrain_torch.diloco.alike import checksums

from ..events import tell
from .samplers import RESEEDED

STEPS, TENSORS_A_STEP = 5, 8
UNCHECKED = (
    "wiretrain cannot tell whether the islands read different batches. If the script draws them by "
    "$WIRETRAIN_ISLAND, set WIRETRAIN_SAME_BATCHES=1 in job_env, which turns this check off."
)


class FirstBatches:
    """Sums each step's integer inputs and its first float input. Later floats differ from GPU to GPU."""

    def __init__(self, *, is_comparable: bool) -> None:
        """Digests are not comparable if the islands differ in their numbers of workers, and so in batches."""
        self._is_comparable = is_comparable
        self.digest: str | None = None
        self._sums: list[list[int]] = []
        self._has_floats, self._is_done = False, os.environ.get("WIRETRAIN_SAME_BATCHES") == "1"
        self._hooks: list[RemovableHandle] = []

    def end_step(self) -> None:
        if self._is_done:
            return
        self._hooks = self._hooks or [
            register_module_forward_pre_hook(self._note),
            register_module_forward_hook(self._note_named, with_kwargs=True),
        ]
        if len(self._sums) < STEPS:
            self._sums.append([])
            self._has_floats = False
        else:
            for hook in self._hooks:
                hook.remove()
            self._is_done = True
            self.digest = str(zlib.crc32(repr(self._sums).encode())) if any(self._sums) else None
            if not (
                RESEEDED or (self.digest and self._is_comparable) or os.environ["WIRETRAIN_ISLAND"] == "0"
            ):
                tell(warning=UNCHECKED)

    def _note_named(self, module: object, _: object, named: Mapping[str, object], __: object) -> None:
        """Hooks do not run inside a compiled model, so take the keyword arguments of the outermost call."""
        if not torch.compiler.is_compiling() and not self._sums[-1]:
            self._note(module, named.values())

    def _note(self, _: object, arguments: Iterable[object]) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        for each in arguments:
            is_input = type(each) is Tensor and each.layout == torch.strided and not each.requires_grad
            if is_input and isinstance(each, Tensor) and len(self._sums[-1]) < TENSORS_A_STEP:
                if not (each.is_floating_point() and self._has_floats):
                    self._sums[-1] += checksums([each])
                self._has_floats |= each.is_floating_point()
