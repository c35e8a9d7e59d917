"""A small GPT-2 under transformers' Trainer, on the bytes of Python's standard library.

It knows nothing of wiretrain but where to write its metrics.
"""

from __future__ import annotations

import argparse
import json
import os
import sysconfig
import time
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

CONTEXT, VALIDATION_WINDOWS = 64, 96


class Metrics(TrainerCallback):
    """As in the GPT example, the seconds are those of the steps."""

    seconds = began = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        began, self.began = self.began, time.perf_counter()
        self.seconds += self.began - began

    def on_evaluate(self, _: Any, state: Any, *__: Any, metrics: dict[str, float], **___: Any) -> None:
        line = {"step": state.global_step, "seconds": self.seconds, "val_loss": metrics["eval_loss"]}
        with Path(os.environ["WIRETRAIN_OUTPUT_DIR"], "metrics.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")
        self.began = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("steps", "seed", "width", "layers", "eval-interval"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--lr", type=float)
    args = parser.parse_args()
    torch.set_num_threads(1)

    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text = bytearray(b"".join(module.read_bytes() for module in modules))
    windows = torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, CONTEXT, CONTEXT)
    rows = [{"input_ids": row, "labels": row} for row in windows]
    held_out = len(rows) // 10

    set_seed(args.seed)
    config = GPT2Config(vocab_size=256, n_positions=CONTEXT, n_embd=args.width, n_layer=args.layers, n_head=4)
    config.update({"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "activation_function": "gelu"})
    arguments = TrainingArguments(
        "out",
        max_steps=args.steps,
        learning_rate=args.lr,
        warmup_steps=args.steps // 10,
        seed=args.seed,
        eval_strategy="steps",
        eval_steps=args.eval_interval,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=rows[:-held_out],
        eval_dataset=rows[-held_out :: held_out // VALIDATION_WINDOWS][:VALIDATION_WINDOWS],
        callbacks=[Metrics()],
    ).train()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
