"""An ordinary Lightning module, in which each rank's target is its own number."""

import sys

import lightning
import torch


class Mean(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1, bias=False)

    def training_step(self, batch):
        return (self.layer(batch) - self.global_rank).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


model = Mean()
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", num_nodes=int(sys.argv[2]), max_epochs=1, logger=False
)
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(80, 1)))
print(f"weight {model.layer.weight.item():.2f}")
