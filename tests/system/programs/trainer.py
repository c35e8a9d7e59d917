"""A script for transformers' Trainer as people write one. It knows nothing of wiretrain."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Progress(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        print(f"starts at step {state.global_step}")


tokens = torch.randint(100, (4096, 16), generator=torch.Generator().manual_seed(0))
rows = [{"input_ids": row, "labels": row} for row in tokens]
trainer = Trainer(
    GPT2LMHeadModel(GPT2Config(vocab_size=100, n_positions=16, n_embd=128, n_layer=1, n_head=2)),
    TrainingArguments(
        "out",
        max_steps=400,
        eval_strategy="steps",
        eval_steps=5,
        save_steps=5,
        save_total_limit=2,
        load_best_model_at_end=True,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    ),
    train_dataset=rows[16:],
    eval_dataset=rows[:16],
    callbacks=[Progress()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)
print("ends with", sum(parameter.sum().item() for parameter in trainer.model.parameters()))
