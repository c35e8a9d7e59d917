"""Train the GPT of gpt.py on islands. It takes the same flags and writes the same files.

gpt.py draws its batches by rank and without a sampler, and every island has a rank 0. So the island's number
goes into the seed of the batches. That is all that a script with a loader of its own needs.
"""

from __future__ import annotations

import os

import gpt
from torch import Tensor

ISLAND = int(os.environ.get("WIRETRAIN_ISLAND", "0"))
draw_by_rank = gpt.draw_batch


def draw_batch(data: Tensor, *, size: int, context: int, seed: int, step: int, rank: int) -> Tensor:
    return draw_by_rank(data, size=size, context=context, seed=seed + 1000 * ISLAND, step=step, rank=rank)


if __name__ == "__main__":
    gpt.draw_batch = draw_batch
    gpt.main()
