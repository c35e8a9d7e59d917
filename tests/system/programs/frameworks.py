"""One small task under Trainer, Accelerate or Lightning, as people write it. It knows nothing of wiretrain.

Each of two hosts sees only its own half of a mapping of tokens, so only shared work can learn both halves.
"""

import os
import sys
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, set_seed

STEPS, BATCH, TOKENS = 150, 8, 16
framework, host = sys.argv[1], int(os.environ.get("WIRETRAIN_ISLAND") or os.environ["GROUP_RANK"])


def rows(half, count):
    first = torch.arange(count) % TOKENS + half * TOKENS
    pairs = torch.stack([first, 2 * TOKENS + (first * 7) % (2 * TOKENS)], dim=1)
    return [{"input_ids": pair, "labels": pair} for pair in pairs]


def trainer():
    from transformers import Trainer, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    arguments = TrainingArguments(
        "out",
        max_steps=int(os.environ.get("STEPS", STEPS)),
        learning_rate=0.01,
        gradient_accumulation_steps=2,
        bf16=True,
        eval_strategy="steps",
        eval_steps=50,
        save_steps=50,
        save_total_limit=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    last = get_last_checkpoint("out") if os.path.isdir("out") else None
    print("resumes from", last)
    Trainer(model, arguments, train_dataset=data, eval_dataset=data[:32]).train(resume_from_checkpoint=last)


def lora():
    from peft import LoraConfig, get_peft_model

    global model  # noqa: PLW0603
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", modules_to_save=["lm_head"]))
    trainer()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
    adam = torch.optim.AdamW(model.parameters(), lr=0.01)
    falling = torch.optim.lr_scheduler.LinearLR(adam, 1, 0.1, STEPS)
    wrapped, optimizer, scheduler = accelerator.prepare(model, adam, falling)
    for batch in torch.utils.data.DataLoader(rows(host, 2 * STEPS * BATCH), BATCH, shuffle=True):
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(wrapped.parameters(), 1)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    if accelerator.is_main_process or accelerator.is_fsdp2:
        accelerator.save_model(wrapped, "out")


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def validation_step(self, batch):
            self.log("loss", self.model(**batch).loss, sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.005)

    workers = int(os.environ["LOCAL_WORLD_SIZE"])
    lightning.Trainer(
        accelerator="cpu",
        devices=workers,
        num_nodes=int(os.environ["WORLD_SIZE"]) // workers,
        max_steps=STEPS,
        accumulate_grad_batches=2,
        gradient_clip_val=1,
        precision="bf16-mixed",
        logger=False,
        enable_progress_bar=False,
    ).fit(
        Task(),
        *(torch.utils.data.DataLoader(each, BATCH, shuffle=each is data) for each in (data, data[:32])),
    )


torch.set_num_threads(1)
set_seed(0)
config = GPT2Config(vocab_size=4 * TOKENS, n_positions=2, n_embd=32, n_layer=1, n_head=2)
config.tie_word_embeddings = False
model, data = GPT2LMHeadModel(config), rows(host, 1024)
model.register_forward_hook(lambda *_: time.sleep(float(os.environ.get("FORWARD_SECONDS", "0"))))
globals()[framework]()
with torch.no_grad():
    other = torch.stack([row["input_ids"] for row in rows(1 - host, TOKENS)])
    guessed = model.eval()(other).logits[:, 0].argmax(dim=1)
    print(f"knows {int((guessed == other[:, 1]).sum())} of {TOKENS}")
