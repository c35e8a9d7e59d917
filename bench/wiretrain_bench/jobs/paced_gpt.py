"""A small GPT that sleeps for $STEP_SECONDS in each step, as if it waited for a GPU. It needs gpt.py."""

from __future__ import annotations

import argparse
import json
import os
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import gpt
import torch
import torch.distributed as dist

CONTEXT, BATCH, SAVE_EVERY, EVALUATE_EVERY = 64, 8, 50, 25
OUTPUT, HOST = Path(os.environ["WIRETRAIN_OUTPUT_DIR"]), os.environ["WIRETRAIN_HOST"]


def with_torchft(stack: ExitStack, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Any:
    """With a gentle outer step, as the learning rate was chosen for DDP."""
    import torchft
    from torchft.local_sgd import DiLoCo

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=10)),
        load_state_dict=lambda state: (model.load_state_dict(state[0]), optimizer.load_state_dict(state[1])),
        state_dict=lambda: (model.state_dict(), optimizer.state_dict()),
        min_replica_size=2,
        use_async_quorum=False,
        replica_id=HOST,
    )
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.5, nesterov=True)
    stack.enter_context(DiLoCo(manager, [model], optimizer, outer, sync_every=8, pin_memory=False))
    return manager


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--torchft", action="store_true")
    args, pace = parser.parse_args(), float(os.environ["STEP_SECONDS"])
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    data, held_out = gpt.load_data(None, context=CONTEXT)
    windows = gpt.windows(held_out, range(0, len(held_out) - CONTEXT, len(held_out) // 48), context=CONTEXT)
    torch.manual_seed(args.seed)
    model = gpt.GPT(context=CONTEXT, width=64, layers=2, heads=4)
    optimizer, step = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95)), 0
    if (checkpoint := OUTPUT / "checkpoint/last.pt").exists():
        step, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    checkpoint.parent.mkdir(exist_ok=True)
    with ExitStack() as stack, (OUTPUT / "metrics.jsonl").open("a", buffering=1) as metrics:
        manager = with_torchft(stack, model, optimizer) if args.torchft else None
        ddp = model if manager else torch.nn.parallel.DistributedDataParallel(model)
        while step < args.steps:
            step = max(step, 8 * manager.current_step() if manager else 0) + 1
            place = {"seed": args.seed, "step": step, "rank": int(HOST[-1])}
            loss = gpt.next_byte_loss(ddp, gpt.draw_batch(data, size=BATCH, context=CONTEXT, **place))
            time.sleep(pace)
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.param_groups[0]["lr"] = gpt.learning_rate(step, steps=args.steps, peak=4e-3)
            optimizer.step()
            optimizer.zero_grad()
            line = {"step": step, "at": time.time()}
            if step % EVALUATE_EVERY == 0 or step == args.steps:
                with torch.no_grad():
                    line["val_loss"] = gpt.next_byte_loss(model, windows).item()
            metrics.write(json.dumps(line) + "\n")
            if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
                gpt.save_model((step, model.state_dict(), optimizer.state_dict()), checkpoint)
    if manager:
        os._exit(0)  # Its threads would outlive the script.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
