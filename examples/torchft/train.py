"""One replica of a data-parallel job that keeps training while a replica is down. Needs no GPU."""

import hashlib
import os
import time
from datetime import timedelta

import torch
from torch import distributed, nn
from torchft import DistributedDataParallel, Manager, Optimizer, ProcessGroupGloo

REPLICA = os.environ["SLURM_JOB_ID"]
HOST = os.environ.get("ADVERTISE", os.uname().nodename)
PATIENCE = timedelta(seconds=30)

torch.set_num_threads(1)
torch.manual_seed(0)
teacher = nn.Linear(16, 1).requires_grad_(False)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
descent = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(time.time_ns())  # gives each replica different data

store = distributed.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
manager = Manager(
    pg=ProcessGroupGloo(timeout=timedelta(seconds=5)),
    # A replica that comes back copies its weights from a peer, so it needs no checkpoint.
    state_dict=model.state_dict,
    load_state_dict=model.load_state_dict,
    min_replica_size=2,
    replica_id=REPLICA,
    rank=0,
    world_size=1,
    store_addr=HOST,
    store_port=store.port,
    hostname=HOST,
    timeout=PATIENCE,
    quorum_timeout=timedelta(minutes=10),
)
network, optimizer = DistributedDataParallel(manager, model), Optimizer(manager, descent)

with open(f"steps-{REPLICA}.log", "a", buffering=1) as log:
    while True:
        before, inputs = manager.current_step(), torch.randn(32, 16)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(network(inputs), teacher(inputs))
        loss.backward()
        optimizer.step()
        if manager.current_step() > before:
            weights = repr([each.tolist() for each in model.parameters()]).encode()
            digest = hashlib.sha256(weights).hexdigest()[:12]
            print(time.time(), manager.current_step(), digest, f"{loss.item():.5f}", file=log)
        time.sleep(0.2)
