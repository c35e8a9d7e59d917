"""Lightning as its guides use it: it resumes from the link to its last save, and tests its best."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(512, 512)

    def on_train_start(self):
        print(f"starts at step {self.global_step}")

    def training_step(self, batch):
        self.log("loss", loss := (self.layer(batch) - batch).square().mean(), sync_dist=True)
        return loss

    def test_step(self, batch):
        print("ends with", self.layer.weight.sum().item())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
saves = ModelCheckpoint("out", monitor="loss", save_last="link", save_top_k=2)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    num_nodes=2,
    max_epochs=300,
    callbacks=[saves],
    default_root_dir="out",
    enable_progress_bar=False,
)
model, rows = Model(), torch.randn(640, 512)
trainer.fit(model, DataLoader(rows, batch_size=64), ckpt_path="last" if sys.argv[1:] else None)
trainer.test(dataloaders=DataLoader(rows[:2]), ckpt_path="best")
