"""Train a small byte-level GPT with DDP, on any file or on Python's own standard library.

Run it alone with `python gpt.py`, or with `torchrun --nproc_per_node=2 gpt.py`. Rank 0 writes
metrics.jsonl and model.pt to $WIRETRAIN_OUTPUT_DIR (default ./output). The defaults suit a few
shared CPU cores; on GPUs, try `--width 384 --layers 6 --context 256 --lr 1e-3 --steps 2000`.

Every node saves checkpoints there too. Started again with the same settings, on any number of
ranks, the script goes on from the newest.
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

sys.path.append(str(Path(__file__).resolve().parent.parent))  # For a checkout that is not installed.
from wiretrain_torch import Checkpoints, SaveOnSigterm

VOCABULARY = 256
STDLIB_BYTES = 4 * 2**20
VALIDATION_PART = 10  # The last tenth of the data is never trained on.
VALIDATION_WINDOWS = 96

Record = dict[str, float]  # A line of metrics.jsonl.
Step = tuple[float, int, float]  # Its loss, tokens and seconds.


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
    parser.add_argument("--checkpoint-interval", type=positive, default=25, help="steps between checkpoints")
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


def run_name(args: argparse.Namespace, *data: Tensor) -> str:
    """Digest what decides the weights, so that a run never takes up the checkpoints of another."""
    names = ("steps", "batch_size", "context", "width", "layers", "heads", "lr", "seed")
    digest = hashlib.sha256(Path(__file__).read_bytes())
    digest.update(json.dumps([getattr(args, name) for name in names]).encode())
    for part in data:
        for start in range(0, len(part), 2**20):
            chunk = part[start : start + 2**20]
            buffer = bytearray(len(chunk))  # A tensor gives up its bytes only through numpy, or slowly.
            torch.frombuffer(buffer, dtype=torch.uint8).copy_(chunk)
            digest.update(buffer)
    return digest.hexdigest()[:12]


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


def summarize(recent: Sequence[Step], *, earlier_seconds: float, device: torch.device) -> Record:
    losses, tokens, seconds = zip(*recent)
    total = torch.tensor(losses, device=device).mean()
    dist.all_reduce(total)
    return {
        "seconds": round(earlier_seconds + sum(seconds), 3),
        "loss": total.item() / dist.get_world_size(),
        "tokens_per_second": round(sum(tokens) / sum(seconds), 1),
    }


def write_metrics(metrics: Path, records: Sequence[Record], *, mode: str) -> None:
    try:
        metrics.parent.mkdir(parents=True, exist_ok=True)
        with metrics.open(mode) as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    except OSError as error:  # A full disk is no reason to stop training.
        say(f"cannot write {metrics}: {error.strerror}")


def report(record: Record, *, steps: int) -> None:
    formats = {"loss": "loss {:.4f}", "tokens_per_second": "{:.0f} tokens/s", "val_loss": "val_loss {:.4f}"}
    figures = [text.format(record[key]) for key, text in formats.items() if key in record]
    say("  ".join([f"step {record['step']}/{steps}", *figures]))


def save_model(checkpoint: object, path: Path) -> None:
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

    # DDP regroups the gradients after its first pass, which changes how their sums are rounded.
    # With that pass out of the way, the first step after a resume is like any other.
    torch.autograd.backward(next_byte_loss(ddp, val_batch[:1]))
    optimizer.zero_grad()

    output = Path(os.environ.get("WIRETRAIN_OUTPUT_DIR", "output"))
    metrics = output / "metrics.jsonl"
    checkpoints = Checkpoints(output / "checkpoints" / run_name(args, train_data, val_data))
    step = 0  # Steps done, which is also the place in the data.
    history: list[Record] = []  # On every rank, as any node may be the next rank 0.
    recent: list[Step] = []  # The steps since the last record.
    if resumed := checkpoints.load():
        step, state = resumed
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        history, recent = state["history"], state["recent"]
    saved_step = step

    if rank == 0:
        parameters = sum(parameter.numel() for parameter in model.parameters())
        say(f"training {parameters:,} parameters on {len(train_data):,} bytes")
        if resumed:
            say(f"resumed from step {step}")
        elif any(folder != checkpoints.folder for folder in checkpoints.folder.parent.glob("*")):
            say(f"starting afresh: {checkpoints.folder.parent} keeps runs with other settings, data or code")
        if step == args.steps:
            say(f"this run has already finished; to repeat it, remove {checkpoints.folder} on every node")
        write_metrics(metrics, history, mode="w")

    def save_checkpoint() -> None:
        nonlocal saved_step
        if step == saved_step:
            return
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        if checkpoints.save(step, {**state, "history": history, "recent": recent}):
            saved_step = step
            if rank == 0:
                say(f"saved checkpoint {step}")

    with SaveOnSigterm(save_checkpoint) as sigterm:
        while True:
            # Report first: SIGTERM may have come between a step and its record.
            evaluate = step % args.eval_interval == 0 or step == args.steps
            recorded = history and history[-1]["step"] == step
            if (evaluate or step % args.log_interval == 0) and not recorded:
                record: Record = {"step": step, "seconds": 0.0}
                if recent:
                    record |= summarize(recent, earlier_seconds=history[-1]["seconds"], device=device)
                    if not math.isfinite(record["loss"]):
                        sys.exit(f"The loss is {record['loss']} at step {step}. Lower --lr.")
                if evaluate:
                    record["val_loss"] = validate(model, val_batch, batch_size=args.batch_size)
                with sigterm.held():
                    history.append(record)
                    recent.clear()
                if rank == 0:
                    write_metrics(metrics, [record], mode="a")
                    report(record, steps=args.steps)

            if step % args.checkpoint_interval == 0 or step == args.steps:
                with sigterm.held():
                    save_checkpoint()
            if step == args.steps:
                break

            started = time.perf_counter()
            batch = draw_batch(
                train_data,
                size=args.batch_size,
                context=args.context,
                seed=args.seed,
                step=step + 1,
                rank=rank,
            )
            loss = next_byte_loss(ddp, batch.to(device))
            torch.autograd.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
            with sigterm.held():
                step += 1
                optimizer.param_groups[0]["lr"] = learning_rate(step, steps=args.steps, peak=args.lr)
                optimizer.step()
                tokens = args.batch_size * args.context * world_size
                recent.append((loss.item(), tokens, time.perf_counter() - started))
            optimizer.zero_grad()

    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if rank == 0:
        write_metrics(metrics, history, mode="w")  # In case the disk was full for a while.
        save_model({"config": config, "step": args.steps, "model": weights}, output / "model.pt")
        say(f"saved {output / 'model.pt'}")
    say(f"rank {rank} weights sha256 {fingerprint(weights)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
