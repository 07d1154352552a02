"""Train as Megatron and NeMo do: on SIGTERM, end the step, save, and exit with 0."""

import signal
import threading
from pathlib import Path

import torch
from model import STEPS, Training, write_result

STEPS_A_LINK = STEPS * 3 // 4
checkpoint, is_asked_to_exit = Path("checkpoint.pt"), threading.Event()
signal.signal(signal.SIGTERM, lambda *_: is_asked_to_exit.set())

training = torch.load(checkpoint, weights_only=False) if checkpoint.exists() else Training()
last = min(training.step + STEPS_A_LINK, STEPS)
while training.step < last and not is_asked_to_exit.is_set():
    training.take_step()
torch.save(training, checkpoint)
if training.step == STEPS:
    write_result(training.net)
