"""Optional parts for training scripts. They need only torch, and also work without wiretrain."""

from .checkpoint import Checkpoint, Checkpoints
from .diloco import DiLoCo
from .sigterm import SaveOnSigterm

__all__ = ["Checkpoint", "Checkpoints", "DiLoCo", "SaveOnSigterm"]
