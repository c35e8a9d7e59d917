"""Train a small byte-level GPT with DDP, on any file or on Python's own standard library.

Run it alone with `python gpt.py`, or with `torchrun --nproc_per_node=2 gpt.py`. Rank 0 writes
metrics.jsonl and model.pt to $WIRETRAIN_OUTPUT_DIR (default ./output). The defaults suit a few
shared CPU cores; on GPUs, try `--width 384 --layers 6 --context 256 --lr 1e-3 --steps 2000`.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import math
import os
import random
import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

VOCABULARY = 256
STDLIB_BYTES = 4 * 2**20
VALIDATION_PART = 10  # The last tenth of the data is never trained on.
VALIDATION_WINDOWS = 96


def parse_args() -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--data", type=Path, metavar="FILE", help="any file, present on every node")
    parser.add_argument("--steps", type=positive, default=100, help="optimizer steps")
    parser.add_argument("--batch-size", type=positive, default=8, help="windows a step, on each rank")
    parser.add_argument("--context", type=positive, default=64, help="bytes in a window")
    parser.add_argument("--width", type=positive, default=96, help="size of an embedding")
    parser.add_argument("--layers", type=positive, default=2, help="transformer blocks")
    parser.add_argument("--heads", type=positive, default=4, help="attention heads")
    parser.add_argument("--lr", type=float, default=5e-3, help="peak learning rate")
    parser.add_argument("--seed", type=int, default=0, help="decides the first weights and every batch")
    parser.add_argument("--log-interval", type=positive, default=5, help="steps between progress lines")
    parser.add_argument("--eval-interval", type=positive, default=25, help="steps between validations")
    args = parser.parse_args()
    if args.width % args.heads:
        parser.error(f"--width {args.width} is not a multiple of --heads {args.heads}")
    if not args.lr > 0:
        parser.error(f"--lr {args.lr} is not a positive number")
    return args


def load_data(path: Path | None, *, context: int) -> tuple[Tensor, Tensor]:
    """Return the bytes to train on and the bytes to validate on."""
    if path is None:
        # Top-level public modules only: that leaves out site-packages, tests and build settings.
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        source = b"".join(module.read_bytes() for module in modules if not module.is_symlink())
        data = torch.frombuffer(bytearray(source[:STDLIB_BYTES]), dtype=torch.uint8)
    elif path.is_file():
        # Mapped rather than read, so that the workers on a host share one copy.
        data = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
    else:
        sys.exit(f"--data: there is no file {path.absolute()}. Put it in job_src, or use node_volumes.")

    held_out = len(data) // VALIDATION_PART
    if held_out <= context:
        sys.exit(
            f"{path or 'The standard library'} holds {len(data)} bytes, and --context {context} needs "
            f"at least {VALIDATION_PART * (context + 1)}. Use more data or a shorter context."
        )
    return data[:-held_out], data[-held_out:]


def windows(data: Tensor, starts: Sequence[int], *, context: int) -> Tensor:
    """Stack windows of context + 1 bytes: the last byte is only ever a target."""
    return torch.stack([data[start : start + context + 1] for start in starts]).long()


def draw_batch(data: Tensor, *, size: int, context: int, seed: int, step: int, rank: int) -> Tensor:
    """Draw a batch with no state between steps, so that a run can be taken up at any step."""
    generator = random.Random(f"{seed}/{step}/{rank}")
    starts = [generator.randrange(len(data) - context) for _ in range(size)]
    return windows(data, starts, context=context)


class Block(nn.Module):
    def __init__(self, *, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        # (batch, position, 3 * width) becomes three of (batch, head, position, width / heads).
        query, key, value = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.feed_forward(x))


class GPT(nn.Module):
    def __init__(self, *, context: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width=width, heads=heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.positions[: tokens.size(1)]
        # The embedding doubles as the output layer, which leaves fewer gradients to send.
        return F.linear(self.norm(self.blocks(x)), self.embedding.weight)


def next_byte_loss(model: nn.Module, batch: Tensor) -> Tensor:
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def validate(model: GPT, batch: Tensor, *, batch_size: int) -> float:
    """Share the windows among the ranks. The result does not depend on how many ranks there are."""
    share = batch[dist.get_rank() :: dist.get_world_size()]
    total = torch.zeros((), device=batch.device)
    for start in range(0, len(share), batch_size):
        part = share[start : start + batch_size]
        total += next_byte_loss(model, part) * len(part)
    dist.all_reduce(total)
    return total.item() / len(batch)


def learning_rate(step: int, *, steps: int, peak: float) -> float:
    """Climb over the first tenth of the run, hold, and descend over the last third."""
    return peak * min(10 * step / steps, 1.0, 3 * (steps - step + 1) / steps)


def report(metrics: Path, record: dict[str, float], *, steps: int) -> None:
    with metrics.open("a") as file:
        file.write(json.dumps(record) + "\n")
    formats = {"loss": "loss {:.4f}", "tokens_per_second": "{:.0f} tokens/s", "val_loss": "val_loss {:.4f}"}
    figures = [text.format(record[key]) for key, text in formats.items() if key in record]
    say("  ".join([f"step {record['step']}/{steps}", *figures]))


def save(checkpoint: object, path: Path) -> None:
    """Write beside the file and rename, so that a crash never leaves half a model."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def fingerprint(weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(bytes(tensor.flatten().view(torch.uint8).tolist()))
    return digest.hexdigest()


def say(line: str) -> None:
    # print() writes the newline separately, which lets the lines of two ranks run together.
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def join_world() -> torch.device:
    """Join the process group, and return the device on which this rank trains."""
    if torch.cuda.is_available():
        backend, device = "nccl", torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    else:
        backend, device = "gloo", torch.device("cpu")

    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:  # Without torchrun, a world of one keeps the rest of the script the same.
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    say(f"rank {dist.get_rank()} of {dist.get_world_size()} on {device} with {backend}")
    return device


def main() -> None:
    args = parse_args()
    train_data, val_data = load_data(args.data, context=args.context)
    if "OMP_NUM_THREADS" not in os.environ:
        # Idle OpenMP threads spin, which makes a step several times slower where nodes share cores.
        torch.set_num_threads(1)
    device = join_world()
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(args.seed)
    config = {name: getattr(args, name) for name in ("context", "width", "layers", "heads")}
    model = GPT(**config).to(device)
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))

    spread = [i * (len(val_data) - args.context) // VALIDATION_WINDOWS for i in range(VALIDATION_WINDOWS)]
    val_batch = windows(val_data, spread, context=args.context).to(device)
    val_loss = validate(model, val_batch, batch_size=args.batch_size)

    output = Path(os.environ.get("WIRETRAIN_OUTPUT_DIR", "output"))
    metrics = output / "metrics.jsonl"
    if rank == 0:
        output.mkdir(parents=True, exist_ok=True)
        metrics.write_text("")
        parameters = sum(parameter.numel() for parameter in model.parameters())
        say(f"training {parameters:,} parameters on {len(train_data):,} bytes")
        report(metrics, {"step": 0, "seconds": 0.0, "val_loss": val_loss}, steps=args.steps)

    losses = []
    started = interval_started = time.perf_counter()
    for step in range(1, args.steps + 1):
        batch = draw_batch(
            train_data, size=args.batch_size, context=args.context, seed=args.seed, step=step, rank=rank
        )
        loss = next_byte_loss(ddp, batch.to(device))
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.param_groups[0]["lr"] = learning_rate(step, steps=args.steps, peak=args.lr)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

        evaluate = step % args.eval_interval == 0 or step == args.steps
        if not evaluate and step % args.log_interval:
            continue

        total = torch.stack(losses).mean()
        dist.all_reduce(total)
        mean_loss = total.item() / world_size  # Waits for the GPU, so read the clock after it.
        if not math.isfinite(mean_loss):
            sys.exit(f"The loss is {mean_loss} at step {step}. Lower --lr.")
        now = time.perf_counter()
        tokens = len(losses) * args.batch_size * args.context * world_size
        record = {
            "step": step,
            "seconds": round(now - started, 3),
            "loss": mean_loss,
            "tokens_per_second": round(tokens / (now - interval_started), 1),
        }
        if evaluate:
            record["val_loss"] = validate(model, val_batch, batch_size=args.batch_size)
        if rank == 0:
            report(metrics, record, steps=args.steps)
        losses.clear()
        interval_started = time.perf_counter()

    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if rank == 0:
        save({"config": config, "step": args.steps, "model": weights}, output / "model.pt")
        say(f"saved {output / 'model.pt'}")
    say(f"rank {rank} weights sha256 {fingerprint(weights)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
