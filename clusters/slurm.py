"""A Slurm cluster in private network and PID namespaces, since its daemons bind every address."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from clusters import NotInstalledError, wait_for
from rollout.processes import child_process

OWNER = "nobody"  # of the jobs
_PROGRAMS = ("slurmctld", "slurmd", "scontrol", "munged", "unshare", "nsenter", "setpriv", "ip")
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
_CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={path}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={path}/state
SlurmdSpoolDir={path}/spool/%n
SlurmctldPidFile={path}/slurmctld.pid
SlurmdPidFile={path}/slurmd-%n.pid
SlurmctldLogFile={path}/slurmctld.log
SlurmdLogFile={path}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1,sched_min_interval=0
ReturnToService=1
SlurmdTimeout={timeout}
KillWait=2
"""


class Slurm(ExitStack):
    def __init__(self, nodes: Sequence[str], agents: bool = True, timeout: int = 300) -> None:
        """A node counts as down once its agent has been silent for `timeout` seconds."""
        super().__init__()
        if os.geteuid() or not all(shutil.which(program, path=_PATH) for program in _PROGRAMS):
            raise NotInstalledError("Slurm needs root, and its servers: run `make clusters`")
        with ExitStack() as stack:
            self.path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self._configure(nodes, timeout)
            self._start(stack)
            for node in nodes if agents else ():
                self.start_agent(node)
            idle = ("sinfo", "-h", "-t", "idle", "-o", "%D %T")
            wait_for(lambda: not agents or self.run(*idle) == f"{len(nodes)} idle", "Slurm's nodes")
            self.push(stack.pop_all())

    def _configure(self, nodes: Sequence[str], timeout: int) -> None:
        self.path.chmod(0o755)
        self.work = self.path / "work"
        for folder in (self.work, self.path / "state", self.path / "spool"):
            folder.mkdir()
        shutil.chown(self.work, OWNER)
        (self.path / "munge.key").touch(0o600)
        (self.path / "munge.key").write_bytes(secrets.token_bytes(128))
        lines = [
            f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={10000 + n} CPUs=1"
            for n, node in enumerate(nodes)
        ]
        lines += ["PartitionName=train Nodes=ALL Default=YES MaxTime=INFINITE State=UP", ""]
        settings = _CONFIGURATION.format(path=self.path, timeout=timeout)
        (self.path / "slurm.conf").write_text(settings + "\n".join(lines))

    def _start(self, stack: ExitStack) -> None:
        # With 127.0.0.1 alone, glibc resolves nothing for Slurm. The shell reaps the daemons.
        script = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo up && sleep 9d; :"
        isolated = ["unshare", "-n", "-p", "--fork", "--kill-child", "--mount-proc"]
        log = stack.enter_context((self.path / "namespace.log").open("wb"))
        # unshare ignores SIGTERM, so it is killed with us.
        command = ["setpriv", "--pdeathsig", "KILL", *isolated, "sh", "-c", script]
        keeper = stack.enter_context(child_process(command, subprocess.PIPE, log, {"PATH": _PATH}))
        stack.callback(keeper.kill)
        if not (keeper.stdout and keeper.stdout.readline()):
            raise NotInstalledError(f"Slurm needs namespaces: {Path(log.name).read_text()}")
        spaces = Path(f"/proc/{keeper.pid}/ns")
        self.prefix = [
            "nsenter",
            f"--net={spaces}/net",
            "env",
            f"SLURM_CONF={self.path}/slurm.conf",
        ]
        self._inside = ["nsenter", f"--pid={spaces}/pid_for_children", f"--mount={spaces}/mnt"]
        self._inside += self.prefix[1:]
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "log-file": "log"}
        options = (f"--{option}={self.path}/munge.{end}" for option, end in files.items())
        self._daemon("munged", *options, f"--seed-file={self.path}/munge.seed")
        self._daemon("slurmctld", "-c", "-i")
        wait_for(lambda: "UP" in self.run("scontrol", "ping", check=False), "slurmctld")

    def _daemon(self, *command: str) -> None:
        subprocess.run([*self._inside, *command], check=True, env={"PATH": _PATH})

    def start_agent(self, node: str, rebooted: bool = False) -> None:
        self._daemon("slurmd", "-N", node, *["-b"] * rebooted)

    def stop_agent(self, node: str) -> None:
        pid = (self.path / f"slurmd-{node}.pid").read_text().strip()
        self._daemon("sh", "-c", 'kill -9 "$1"', "-", pid)

    def set_agent(self, node: str, is_up: bool) -> None:
        self.start_agent(node, rebooted=True) if is_up else self.stop_agent(node)

    def busy_nodes(self) -> set[str]:
        return set(self.run("sinfo", "-h", "-N", "-t", "alloc,mix,comp", "-o", "%N").split())

    def held_nodes(self) -> set[str]:
        return set(self.run("sinfo", "-h", "-N", "-t", "drain,resv", "-o", "%N").split())

    def run(self, *command: str, check: bool = True) -> str:
        done = subprocess.run([*self.prefix, *command], capture_output=True, text=True)
        if check and done.returncode:
            raise RuntimeError(f"{command}: {done.stderr}")
        return done.stdout.strip()

    def submit(self, *options: str) -> str:
        """As an ordinary user. Returns the job's id."""
        user = ("setpriv", f"--reuid={OWNER}", "--regid=65534", "--clear-groups")
        return self.run(*user, "sbatch", "--parsable", f"--chdir={self.work}", *options)
