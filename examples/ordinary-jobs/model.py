"""A tiny model that all three jobs train. Its weights depend only on how many steps it has had."""

import hashlib
import os
import time
from pathlib import Path

import torch

STEPS = int(os.environ.get("STEPS", "400"))
PACE = float(os.environ.get("PACE", "1"))  # seconds that a step takes
torch.set_num_threads(1)


def network() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def optimizer_for(net: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(net.parameters(), lr=0.01)


def loss_at(net: torch.nn.Module, step: int) -> torch.Tensor:
    time.sleep(PACE)
    print(f"step {step} pid {os.getpid()} time {time.time()}", flush=True)
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
    return torch.nn.functional.mse_loss(net(inputs), inputs.sin().sum(1, keepdim=True))


def write_result(net: torch.nn.Module) -> None:
    weights = repr([each.tolist() for each in net.parameters()])
    Path("result").write_text(hashlib.sha256(weights.encode()).hexdigest())


class Training:
    """A training loop's whole state, for the jobs that don't use Lightning."""

    def __init__(self) -> None:
        self.net, self.step = network(), 0
        self.optimizer = optimizer_for(self.net)

    def take_step(self) -> None:
        self.optimizer.zero_grad()
        loss_at(self.net, self.step).backward()
        self.optimizer.step()
        self.step += 1
