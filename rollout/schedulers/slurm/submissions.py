"""Find the options that a job was submitted with, where squeue doesn't show them."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from rollout.schedulers.base import SchedulerError
from rollout.schedulers.slurm.commands import Commands

_SIGNAL = re.compile(r"(?:^|\s)--signal[= ]+[\"']?(?:([RB]{1,2}):)?(?:SIG)?([A-Z0-9]+)", re.I)
_OPEN_MODE = re.compile(r"(?:^|\s)--open-mode[= ]+[\"']?([at])", re.I)
_SINGLETON = re.compile(r"(?:^|\s)(?:--dependency[= ]|-d) *\S*singleton")
# These would end or freeze the job, and not warn it.
_NO_WARNING = ("KILL", "9", "STOP", "19")


@dataclass(frozen=True)
class Submission:
    """This holds what a job's script and command line say. None means that they don't say."""

    signal: str | None  # as in `Terms`
    appends: bool | None
    is_singleton: bool
    is_complete: bool  # False: Slurm has kept no record of the command line

    @classmethod
    def parse(cls, script: str, command_line: str | None) -> "Submission":
        """Read the options as sbatch does: the command line wins, and then the last line."""
        lines = (line.strip() for line in script.splitlines())
        head = takewhile(lambda line: not line or line.startswith("#"), lines)
        directives = [line[7:].partition(" #")[0] for line in head if line.startswith("#SBATCH")]
        options = " ".join([*directives, command_line or ""])
        signals = [
            "B:" * ("B" in to.upper()) + name.upper()
            for to, name in _SIGNAL.findall(options)
            if name.upper() not in _NO_WARNING
        ]
        modes = _OPEN_MODE.findall(options)
        return cls(
            signal=signals[-1] if signals else None,
            appends=modes[-1].lower() == "a" if modes else None,
            is_singleton=bool(_SINGLETON.search(options)),
            is_complete=command_line is not None,
        )


async def read_submission(commands: Commands, address: str, script_path: str) -> Submission:
    """Read a job's submission. `script_path` shows where sbatch's own options end."""
    script = await commands.run("scontrol", "write", "batch_script", address, "-")
    shown = await commands.run("scontrol", "show", "job", address)
    line = next(iter(re.findall(r"^   SubmitLine=(.+)", shown, re.M)), None)  # from 25.11
    if line is None:
        with suppress(SchedulerError):  # there may be no accounting, or no right to run sacct
            line = await commands.run("sacct", "-XnP", "-o", "SubmitLine", "-j", address)
    if line and script_path:
        name = re.escape(script_path.split()[0].rpartition("/")[2])
        line = re.split(rf"\s(?!-)(?:\S*/)?{name}(?:\s|$)", line)[0]
    return Submission.parse(script, (line or "").strip() or None)
