"""Small training tasks that need no download."""

from __future__ import annotations

import string
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gpt
import matplotlib
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn
from torch.nn import functional as F

CONTEXT, GLYPH, RANK = 64, 16, 8
Batch = tuple[Tensor, Tensor]


class Task(NamedTuple):
    model: nn.Module
    draw: Callable[[int, torch.Generator], Batch]
    held_out: Batch
    batch: int  # Of all hosts together.


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def pretraining(width: int, layers: int, batch: int) -> Task:
    """On the source of Python's standard library."""
    model = gpt.GPT(context=CONTEXT, width=width, layers=layers, heads=4)
    return _on_text(model, *gpt.load_data(None, context=CONTEXT))._replace(batch=batch)


def fine_tuning(model: nn.Module) -> Task:
    """On C++, from torch's headers."""
    headers = sorted(Path(torch.__file__).with_name("include").glob("c10/**/*.h"), key=lambda path: path.name)
    parts = [
        b"".join(path.read_bytes() for n, path in enumerate(headers) if (n % 10 == 0) == is_held)
        for is_held in (False, True)
    ]
    return _on_text(model, *(torch.frombuffer(bytearray(part), dtype=torch.uint8) for part in parts))


def _on_text(model: nn.Module, text: Tensor, held_out: Tensor) -> Task:
    def at(data: Tensor, starts: Tensor) -> Batch:
        rows = data[starts[:, None] + torch.arange(CONTEXT + 1)].long()
        return rows[:, :-1], rows[:, 1:]

    def draw(size: int, generator: torch.Generator) -> Batch:
        return at(text, torch.randint(len(text) - CONTEXT, (size,), generator=generator))

    return Task(model, draw, at(held_out, torch.linspace(0, len(held_out) - CONTEXT - 2, 1024).long()), 32)


class Adapted(nn.Module):
    """A frozen linear map with LoRA."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.base(x), self.up(self.down(x)), alpha=2)


def with_lora(model: nn.Module) -> nn.Module:
    for parent in list(model.requires_grad_(False).modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Adapted(child))
    return model


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(_conv(inputs, outputs, 3, stride), nn.ReLU(), _conv(outputs, outputs, 3, 1))
        self.skip = nn.Identity() if stride == 1 else _conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


def _conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def glyphs() -> Task:
    """ResNet-8 reads distorted, noisy letters and digits in the DejaVu fonts that come with matplotlib."""
    signs = string.ascii_letters + string.digits
    paths = sorted(Path(matplotlib.get_data_path(), "fonts/ttf").glob("DejaVu*.ttf"))
    fonts = [ImageFont.truetype(path, 22) for path in paths if "Display" not in path.name]
    pixels = bytearray()
    for font in fonts:
        for sign in signs:
            ImageDraw.Draw(image := Image.new("L", (32, 32))).text((16, 16), sign, 255, font, "mm")
            pixels += image.tobytes()
    images = torch.frombuffer(pixels, dtype=torch.uint8).view(-1, 1, 32, 32) / 255

    def draw(size: int, generator: torch.Generator) -> Batch:
        chosen = torch.randint(len(images), (size,), generator=generator)
        maps = torch.eye(2, 3) + 0.15 * torch.randn(size, 2, 3, generator=generator)
        grid = F.affine_grid(maps, [size, 1, GLYPH, GLYPH], align_corners=False)
        seen = F.grid_sample(images[chosen], grid, align_corners=False)
        return seen + 0.2 * torch.randn(seen.shape, generator=generator), chosen % len(signs)

    blocks = Residual(16, 16), Residual(16, 32), Residual(32, 64)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(signs))
    model = nn.Sequential(_conv(1, 16, 3, 1), nn.ReLU(), *blocks, *head)
    return Task(model, draw, draw(8192, torch.Generator().manual_seed(2**40)), 64)
