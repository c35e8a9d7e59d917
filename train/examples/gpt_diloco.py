"""Train the GPT of gpt.py with DiLoCo, for links that are too slow for DDP.

It takes the flags of gpt.py, writes the same files and resumes in the same way. `seconds` in metrics.jsonl
is the time on the clock, since the hosts also exchange weights while they validate.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
import time
from pathlib import Path

import gpt
import torch
import torch.distributed as dist
from torch import nn

from wiretrain_torch import Checkpoints, DiLoCo, SaveOnSigterm


def parse_args() -> tuple[argparse.Namespace, dict[str, float], bool]:
    """Return the flags of gpt.py, DiLoCo's arguments, and whether this is the control."""
    parser = argparse.ArgumentParser(
        description=__doc__, argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    parser.add_argument("--every", type=int, help="steps between outer steps")
    parser.add_argument("--overlap", type=int, help="steps that an exchange may take")
    parser.add_argument("--outer-lr", type=float, help="learning rate of the outer step")
    parser.add_argument("--outer-momentum", type=float, help="Nesterov momentum of the outer step")
    parser.add_argument("--warmup", type=int, help="steps in which the outer step is a plain mean")
    parser.add_argument("--alone", action="store_true", help="a control, in which the hosts share nothing")
    own, sys.argv[1:] = parser.parse_known_args()
    outer = vars(own)
    return gpt.parse_args(), outer, outer.pop("alone", False)


def main() -> None:
    args, outer, alone = parse_args()
    train_data, val_data = gpt.load_data(args.data, context=args.context)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    device = gpt.join_world()
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(args.seed)
    config = {name: getattr(args, name) for name in ("context", "width", "layers", "heads")}
    model = gpt.GPT(**config).to(device)
    diloco = DiLoCo(model, **outer)  # type: ignore[arg-type]
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))

    room, count = len(val_data) - args.context, gpt.VALIDATION_WINDOWS
    val_batch = gpt.windows(val_data, [i * room // count for i in range(count)], context=args.context)

    output = Path(os.environ.get("WIRETRAIN_OUTPUT_DIR", "output"))
    method = f"{diloco.every}-{diloco.overlap}-{diloco.outer_lr}-{diloco.outer_momentum}-{diloco.warmup}"
    name = f"{gpt.run_name(args, train_data, val_data)}-{'alone' if alone else method}"
    checkpoints = Checkpoints(output / "checkpoints" / name)
    step = 0
    history: list[gpt.Record] = []
    if resumed := checkpoints.load():
        step, state = resumed
        diloco.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        history = state["history"]
    if rank == 0:
        gpt.say(f"resumed from step {step}" if resumed else f"training on {len(train_data):,} bytes")
        gpt.write_metrics(output / "metrics.jsonl", history, mode="w")

    def save_checkpoint() -> None:
        if step == args.steps and not (history and history[-1]["step"] == step):
            return  # The hosts are still merging their weights, and this would pass for the finished run.
        state = {"model": diloco.state_dict(), "optimizer": optimizer.state_dict(), "history": history}
        if checkpoints.save(step, state) and rank == 0:
            gpt.say(f"saved checkpoint {step}")

    def record(recent: list[gpt.Step]) -> None:
        line = {"step": step, **gpt.summarize(recent, earlier_seconds=0, device=device)}
        if not math.isfinite(line["loss"]):
            sys.exit(f"The loss is {line['loss']} at step {step}. Lower --lr or --outer-lr.")
        if step % args.eval_interval == 0 or step == args.steps:
            line["val_loss"] = gpt.validate(model, val_batch.to(device), batch_size=args.batch_size)
        history.append(line | {"seconds": round(time.perf_counter() - began, 3)})
        if rank == 0:
            gpt.write_metrics(output / "metrics.jsonl", history[-1:], mode="a")
            gpt.report(line, steps=args.steps)

    began = time.perf_counter() - (history[-1]["seconds"] if history else 0)
    recent: list[gpt.Step] = []
    with SaveOnSigterm(save_checkpoint) as sigterm:
        while step < args.steps:
            started = time.perf_counter()
            batch = gpt.draw_batch(
                train_data,
                size=args.batch_size,
                context=args.context,
                seed=args.seed,
                step=step + 1,
                rank=rank,
            )
            loss = gpt.next_byte_loss(diloco, batch.to(device))
            torch.autograd.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
            with sigterm.held():
                step += 1
                optimizer.param_groups[0]["lr"] = gpt.learning_rate(step, steps=args.steps, peak=args.lr)
                optimizer.step()
            optimizer.zero_grad()
            if not alone:
                (diloco.step if step < args.steps else diloco.finish)(sigterm.held)

            tokens = args.batch_size * args.context * world_size
            recent.append((loss.item(), tokens, time.perf_counter() - started))
            if step % args.log_interval == 0 or step % args.eval_interval == 0 or step == args.steps:
                record(recent)
                recent.clear()
            if step % args.checkpoint_interval == 0 or step == args.steps:
                with sigterm.held():
                    save_checkpoint()

    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if rank == 0:
        gpt.save_model({"config": config, "step": args.steps, "model": weights}, output / "model.pt")
        gpt.say(f"saved {output / 'model.pt'}")
    gpt.say(f"rank {rank} weights sha256 {gpt.fingerprint(weights)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
