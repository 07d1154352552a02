"""Read the settings of Slurm's that decide how a job may be moved."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

from rollout.schedulers.base import SchedulerError
from rollout.schedulers.slurm.commands import Commands, seconds_in


@dataclass(frozen=True)
class Config:
    """This holds slurm.conf's values, and how each partition and QOS is preempted."""

    values: dict[str, str] = field(default_factory=dict)
    partitions: dict[str, str] = field(default_factory=dict)  # their PreemptMode
    qos: dict[str, tuple[str, str]] = field(default_factory=dict)  # mode, and exempt time

    def __getitem__(self, key: str) -> str:
        return self.values.get(key, "")

    def is_on(self, key: str) -> bool:
        return self[key].lower() in ("1", "yes")

    def is_before(self, release: str) -> bool:
        """Return whether this Slurm is older than a release such as `24.11`."""
        return self["SLURM_VERSION"] < release

    @property
    def has_accounting(self) -> bool:
        return "slurmdbd" in self["AccountingStorageType"]

    def cancels_to_preempt(self, partition: str, qos: str) -> bool:
        """Return whether Slurm would cancel such a job to preempt it, and not run it again."""
        mode = self.partitions.get(partition, "")
        if "qos" in self["PreemptType"]:
            mode = self.qos.get(qos, ("", ""))[0].replace("cluster", "") or self["PreemptMode"]
        return "cancel" in mode.lower()

    def exempt_time(self, qos: str) -> float:
        """Return the real seconds that the site has promised a job before it is preempted."""
        return seconds_in(self.qos.get(qos, ("", ""))[1] or self["PreemptExemptTime"]) or 0.0


async def read_config(commands: Commands) -> Config:
    shown = await commands.run("scontrol", "show", "config")
    config = Config(dict(re.findall(r"^(\w+) *= (.*)$", shown, re.M)))
    for row in await commands.table(["sinfo", "--all"], ["PartitionName", "PreemptMode"]):
        config.partitions[row["PartitionName"]] = row["PreemptMode"]
    if config.has_accounting:
        with suppress(SchedulerError):  # an outage of slurmdbd must not stop a rollout
            fields = "format=name,preemptmode,preemptexempttime"
            listed = await commands.run("sacctmgr", "-nP", "show", "qos", fields)
            for name, mode, exempt in re.findall(r"^(.+)\|(.*)\|(.*)$", listed, re.M):
                config.qos[name] = (mode, exempt)
    return config
