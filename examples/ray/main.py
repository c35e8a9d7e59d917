"""Runs a task on every node of the Ray cluster, and then trains a small model with Ray Train."""

from __future__ import annotations

import argparse
import os
import time

import ray
import ray.train.torch
import torch
from ray.train import RunConfig, ScalingConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

JOIN_SECONDS = 300


def host_name() -> str:
    return os.environ["WIRETRAIN_HOST"]


def train() -> None:
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer, device = torch.optim.SGD(model.parameters(), lr=0.1), ray.train.torch.get_device()
    for _ in range(100):
        batch = torch.randn(32, 8, device=device)
        loss = torch.nn.functional.mse_loss(model(batch), batch.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    print(f"trained on {host_name()} in a world of {torch.distributed.get_world_size()}: loss {loss:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stay", type=float, default=0, help="seconds to keep the cluster up afterwards")
    stay, hosts = parser.parse_args().stay, int(os.environ["NNODES"])
    ray.init()
    deadline = time.monotonic() + JOIN_SECONDS
    while len(nodes := [node for node in ray.nodes() if node["Alive"]]) < hosts:
        if time.monotonic() > deadline:
            raise SystemExit(f"Only {len(nodes)} of {hosts} hosts have joined the Ray cluster.")
        time.sleep(1)

    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    tasks = [ray.remote(host_name).options(scheduling_strategy=place).remote() for place in places]
    print("tasks ran on", *sorted(ray.get(tasks)))

    gpus = int(ray.cluster_resources().get("GPU", 0))
    scaling = ScalingConfig(num_workers=gpus or hosts, use_gpu=bool(gpus), placement_strategy="SPREAD")
    storage = RunConfig(storage_path=os.environ["WIRETRAIN_OUTPUT_DIR"])
    ray.train.torch.TorchTrainer(train, scaling_config=scaling, run_config=storage).fit()
    print("Ray Train has finished")
    time.sleep(stay)


if __name__ == "__main__":
    main()
