"""Train with PyTorch Lightning, which saves and requeues its Slurm job on SIGUSR1."""

import lightning
import torch
from model import STEPS, loss_at, network, optimizer_for, write_result


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = network()

    def training_step(self, *_: object) -> torch.Tensor:
        return loss_at(self.net, self.global_step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optimizer_for(self.net)


module = Module()
trainer = lightning.Trainer(
    max_steps=STEPS, accelerator="cpu", logger=False, enable_progress_bar=False
)
trainer.fit(module, torch.utils.data.DataLoader(range(STEPS)))
write_result(module.net)
