"""An ordinary Accelerate loop, in which each rank's target is its own number."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(1, 1, bias=False)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.2))
for _ in range(40):
    optimizer.zero_grad()
    accelerator.backward((model(torch.ones(1)) - accelerator.process_index).square().sum())
    optimizer.step()
print(f"weight {next(model.parameters()).item():.2f}")
accelerator.end_training()
