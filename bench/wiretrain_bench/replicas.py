"""Trains one of tasks.py with a process for each host, on loopback, and prints the first host's loss."""

from __future__ import annotations

import argparse
import os
import socket
import sys
import tempfile
from pathlib import Path

import gpt
import torch
import torch.distributed as dist
from torch import nn

from wiretrain_torch.diloco.hosts import Hosts
from wiretrain_torch.diloco.layout import hidden_matrices
from wiretrain_torch.diloco.rounds import Rounds, Settings

from . import tasks


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("pretraining", "fine-tuning", "lora", "resnet"))
    parser.add_argument("--optimizer", choices=("adamw", "sgd", "muon"), default="adamw")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--every", type=int, help="without it, one process takes DDP's steps")
    parser.add_argument("--base", type=Path, help="the weights that pretraining writes, and the others read")
    sizes = {"steps": 1000, "batch": 32, "width": 96, "layers": 2}
    for name, default in {"hosts": 4, "bits": 8, "seed": 0, **sizes}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def task_for(args: argparse.Namespace) -> tasks.Task:
    torch.manual_seed(args.seed)
    task = tasks.glyphs() if args.task == "resnet" else tasks.pretraining(args.width, args.layers, args.batch)
    if args.task in ("fine-tuning", "lora"):
        task.model.load_state_dict(torch.load(args.base))
        return tasks.fine_tuning(tasks.with_lora(task.model) if args.task == "lora" else task.model)
    return task


def optimizers_for(model: nn.Module, kind: str) -> list[torch.optim.Optimizer]:
    trained = [each for each in model.parameters() if each.requires_grad]
    if kind == "sgd":
        return [torch.optim.SGD(trained, momentum=0.9, weight_decay=1e-4)]
    hidden = hidden_matrices([model]) if kind == "muon" else set()
    adamw = torch.optim.AdamW(
        [each for each in trained if id(each) not in hidden], betas=(0.9, 0.95), fused=True
    )
    matrices = [each for each in trained if id(each) in hidden]
    return [adamw, torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")] if matrices else [adamw]


def train(args: argparse.Namespace, task: tasks.Task, host: int) -> None:
    model, optimizers, rounds = task.model, optimizers_for(task.model, args.optimizer), None
    if args.every:
        rounds = Rounds(
            model, list(model.parameters()), Hosts(), Settings(args.every, bits=args.bits), sys.exit
        )
        rounds.outer.rebase()
    generator = torch.Generator().manual_seed(args.seed)
    for step in range(1, args.steps + 1):
        batch = task.draw(task.batch, generator)
        shares = list(zip(*(each.chunk(args.hosts) for each in batch)))
        # Only with batch norm does DDP differ from one large batch.
        own = [shares[host]] if rounds else shares if args.task == "resnet" else [batch]
        for inputs, targets in own:
            torch.autograd.backward(tasks.loss_of(model, (inputs, targets)) / len(own))
        if args.task != "resnet":
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = gpt.learning_rate(step, steps=args.steps, peak=args.lr)
            optimizer.step()
            optimizer.zero_grad()
        if rounds:
            rounds.step()
    if rounds:
        rounds.close()


def main() -> None:
    args, host = parse_args(), 0
    torch.set_num_threads(1)
    task = task_for(args)
    optimizers_for(task.model, args.optimizer)  # Its imports take seconds, which the forks are spared.
    with tempfile.NamedTemporaryFile(delete=False) as store:
        if args.every:
            host = next((host for host in range(1, args.hosts) if not os.fork()), 0)
            os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
            dist.init_process_group("gloo", f"file://{store.name}", rank=host, world_size=args.hosts)
        train(args, task, host)
    if host:
        os._exit(0)
    Path(store.name).unlink(missing_ok=True)
    with torch.no_grad():
        losses = [
            tasks.loss_of(task.model.eval(), each)
            for each in zip(*(half.chunk(16) for half in task.held_out))
        ]
    print(torch.stack(losses).mean().item())
    if args.base and args.task == "pretraining":
        torch.save(task.model.state_dict(), args.base)


if __name__ == "__main__":
    main()
