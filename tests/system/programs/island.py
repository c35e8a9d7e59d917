"""A DDP loop in which each island sees only its own half of a mapping. Files make it misbehave."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

TOKENS = 16
island = int(os.environ["WIRETRAIN_ISLAND"])
torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Embedding(2 * TOKENS, 32), torch.nn.Linear(32, 2 * TOKENS))
ddp = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
Path("out").mkdir(exist_ok=True)


def is_told(what):
    told = torch.tensor(int(dist.get_rank() == 0 and Path(what).exists()))
    dist.broadcast(told, 0)
    if told and dist.get_rank() == 0:
        Path(what).unlink()
    return told


def knows(half):
    tokens = torch.arange(TOKENS) + half * TOKENS
    return int((model(tokens).argmax(dim=1) == tokens * 7 % (2 * TOKENS)).sum())


for step in range(10**5):
    torch.manual_seed(step + 10**6 * (island // 2))
    tokens = torch.randint(TOKENS, (8,)) + TOKENS * (0 if "SAME" in os.environ else island % 2)
    torch.nn.functional.cross_entropy(ddp(tokens), tokens * 7 % (2 * TOKENS)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 0:
        print(f"begins as {os.getpid()}, knowing {knows(0)} and {knows(1)}")
    for what, factor in (("outlier", 1000), ("nan", float("nan"))):
        if is_told(what):
            model[1].weight.data.mul_(factor)
    if is_told("end"):
        break
    time.sleep(0.03 * (1 + island))
if dist.get_rank() == 0:
    torch.save(model.state_dict(), "out/model.pt")
    Path("out/island").write_text(str(island))
print(f"ends knowing {knows(0)} and {knows(1)} with {float(model[1].weight.detach().sum())}")
dist.destroy_process_group()
