"""A regression with Hugging Face Accelerate, which knows nothing of wiretrain."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
inputs = torch.randn(256, 4)
data = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)
model = torch.nn.Linear(4, 1)
model, optimizer, data = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), data)
for _ in range(3):
    for x, y in data:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
weights = accelerator.gather(accelerator.unwrap_model(model).weight.detach())
assert torch.equal(weights[0], weights[1])
assert torch.allclose(weights[0], torch.ones(4), atol=0.01)
accelerator.print(f"learnt on {accelerator.num_processes} processes, {len(data)} batches each")
accelerator.end_training()
