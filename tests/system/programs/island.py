"""A DDP loop in which each island sees only its own half of a mapping. Files make it misbehave.

Each half has its own classes. With one softmax over both, an island that trains alone would unlearn the
other's half, by an amount that depends on how long the other takes to restart.
"""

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


def chances(half):
    """That the model gives the right class of each token in this half."""
    tokens = torch.arange(TOKENS)
    logits = model(tokens + half * TOKENS).chunk(2, dim=1)[half]
    return logits.softmax(dim=1)[tokens, tokens * 7 % TOKENS]


def knows(half):
    return int((chances(half) > 0.5).sum())


is_sure = False
for step in range(10**5):
    torch.manual_seed(step + 10**6 * (island // 2))
    tokens, half = torch.randint(TOKENS, (8,)), 0 if "SAME" in os.environ else island % 2
    logits = ddp(tokens + half * TOKENS).chunk(2, dim=1)[half]
    torch.nn.functional.cross_entropy(logits, tokens * 7 % TOKENS).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 0:
        print(f"begins as {os.getpid()}, knowing {knows(0)} and {knows(1)}")
    if not is_sure and (is_sure := min(chances(0).min(), chances(1).min()) > 0.8):
        print("is sure of both halves")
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
