"""A Slurm cluster in private namespaces, since its daemons bind every address."""

import os
import pwd
import re
import secrets
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ClusterShell.NodeSet import NodeSet

from clusters import NotInstalledError, wait_for
from clusters.slurm_releases import INSTALLED, folder_of, is_fetched
from rollout.processes import child_process

OWNER = "daemon"  # of the jobs; 26.05 makes no reservation for `nobody`
_PLUGINS = "usr/lib/*/slurm-wlm"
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
MessageTimeout={message_timeout}
KillWait=2
"""
_ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={path}/munge.sock
AccountingStorageEnforce=associations,limits,qos
"""
_SLURMDBD = """\
AuthInfo=socket={path}/munge.sock
DbdHost=localhost
DbdAddr=127.0.0.1
SlurmUser=root
PidFile={path}/slurmdbd.pid
LogFile={path}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
"""


def _node_lines(nodes: Sequence[str], agents: bool) -> list[str]:
    if agents:
        return [
            f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={10000 + n} CPUs=1"
            for n, node in enumerate(nodes)
        ]
    # Large sites write ranges. Every Slurm command parses this file, and 28,000 lines take 2 s.
    racks = (nodes[start : start + 18] for start in range(0, len(nodes), 18))
    return [
        f"NodeName={NodeSet.fromlist(rack)} NodeAddr=127.{1 + n // 256}.{n % 256}.[1-{len(rack)}]"
        for n, rack in enumerate(racks)
    ]


class Slurm(ExitStack):
    def __init__(
        self,
        nodes: Sequence[str],
        agents: bool = True,
        timeout: int = 300,
        *,
        release: str = INSTALLED,
        settings: Sequence[str] = (),
        blocks: Sequence[Sequence[str]] = (),
        accounting: bool = False,
    ) -> None:
        """A node counts as down once its agent has been silent for `timeout` seconds.

        `settings` are more lines for slurm.conf, and `blocks` are the nodes of each block of
        `topology/block`. With `accounting`, only root and the jobs' owner have associations.
        `blocks` and `accounting` need a newer release than the installed one.
        """
        super().__init__()
        has_programs = all(shutil.which(program, path=_PATH) for program in _PROGRAMS)
        if os.geteuid() or not (has_programs and is_fetched(release)):
            raise NotInstalledError("Slurm needs root, and its servers: run `make clusters`")
        self.release = release
        with ExitStack() as stack:
            self.path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            more = [*settings, *self._topology(blocks), _ACCOUNTING * accounting]
            self._configure(_node_lines(nodes, agents), timeout, "\n".join(more))
            self._isolate(stack)
            self._start(accounting)
            for node in nodes if agents else ():
                self.start_agent(node)
            idle = ("sinfo", "-h", "-t", "idle", "-o", "%D %T")
            wait_for(lambda: not agents or self.run(*idle) == f"{len(nodes)} idle", "Slurm's nodes")
            self.push(stack.pop_all())

    def _topology(self, blocks: Sequence[Sequence[str]]) -> list[str]:
        if not blocks:
            return []
        lines = [f"BlockName=b{n} Nodes={','.join(nodes)}\n" for n, nodes in enumerate(blocks)]
        (self.path / "topology.conf").write_text(f"{''.join(lines)}BlockSizes={len(blocks[0])}\n")
        return ["TopologyPlugin=topology/block"]

    def _configure(self, lines: list[str], timeout: int, more: str) -> None:
        self.path.chmod(0o755)
        self.work = self.path / "work"
        for folder in (self.work, self.path / "state", self.path / "spool"):
            folder.mkdir()
        shutil.chown(self.work, OWNER)
        (self.path / "munge.key").touch(0o600)
        (self.path / "munge.key").write_bytes(secrets.token_bytes(128))
        lines += ["PartitionName=train Nodes=ALL Default=YES MaxTime=INFINITE State=UP", ""]
        # A ping to a dead node holds up all the others for MessageTimeout. If that is near
        # SlurmdTimeout, Slurm takes healthy nodes down too.
        timeouts = {"timeout": timeout, "message_timeout": min(timeout // 3, 10)}
        settings = (_CONFIGURATION + more).format(path=self.path, **timeouts)
        (self.path / "slurm.conf").write_text("\n".join([settings, *lines]))
        if self.release != INSTALLED:
            (self.path / "cgroup.conf").write_text("CgroupPlugin=disabled\n")

    def _mounts(self) -> list[str]:
        """Return the commands that lay this release of Slurm over the installed one."""
        if self.release == INSTALLED:
            return []
        root = folder_of(self.release)
        (plugins,) = root.glob(_PLUGINS)
        return [
            shlex.join(["mount", "-t", "overlay", "-o", f"lowerdir={root}/usr:/usr", "x", "/usr"]),
            shlex.join(["mount", "--bind", str(plugins), f"/{plugins.relative_to(root)}"]),
        ]

    def _isolate(self, stack: ExitStack) -> None:
        # With 127.0.0.1 alone, glibc resolves nothing for Slurm. The shell reaps the daemons.
        network = ["ip link set lo up", "ip addr add 127.0.0.2/8 dev lo"]
        script = " && ".join([*network, *self._mounts(), "echo up", "sleep 9d; :"])
        isolated = ["unshare", "-n", "-p", "--fork", "--kill-child", "--mount-proc"]
        log = stack.enter_context((self.path / "namespace.log").open("wb"))
        # unshare ignores SIGTERM, so it is killed with us.
        command = ["setpriv", "--pdeathsig", "KILL", *isolated, "sh", "-c", script]
        keeper = stack.enter_context(child_process(command, subprocess.PIPE, log, {"PATH": _PATH}))
        stack.callback(keeper.kill)
        if not (keeper.stdout and keeper.stdout.readline()):
            raise NotInstalledError(f"Slurm needs namespaces: {Path(log.name).read_text()}")
        spaces = Path(f"/proc/{keeper.pid}/ns")
        configured = [f"--net={spaces}/net", "env", f"SLURM_CONF={self.path}/slurm.conf"]
        mounts = f"--mount={spaces}/mnt"
        self.prefix = ["nsenter", *[mounts] * (self.release != INSTALLED), *configured]
        self._inside = ["nsenter", f"--pid={spaces}/pid_for_children", mounts, *configured]

    def _start(self, accounting: bool) -> None:
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "log-file": "log"}
        options = (f"--{option}={self.path}/munge.{end}" for option, end in files.items())
        self._daemon("munged", *options, f"--seed-file={self.path}/munge.seed")
        if accounting:
            self._start_accounting()
        self._daemon("slurmctld", "-c", "-i")
        wait_for(lambda: "UP" in self.run("scontrol", "ping", check=False), "slurmctld")

    def _start_accounting(self) -> None:
        options = ["--no-defaults", "--user=root", f"--datadir={self.path}/mysql"]
        options += [f"--log-error={self.path}/mysql.log", "--innodb-flush-log-at-trx-commit=0"]
        options += ["--innodb-log-file-size=8M", "--max-connections=20", "--table-open-cache=200"]
        self.run("mariadb-install-db", *options, "--skip-test-db", "--force")
        options += [f"--socket={self.path}/mysql.sock", "--bind-address=127.0.0.1"]
        options += ["--skip-grant-tables", "--innodb-snapshot-isolation=OFF"]
        self._daemon("setsid", "--fork", "mariadbd", *options)
        wait_for((self.path / "mysql.sock").exists, "MariaDB")
        (self.path / "slurmdbd.conf").touch(0o600)
        (self.path / "slurmdbd.conf").write_text(_SLURMDBD.format(path=self.path))
        self._daemon("slurmdbd")
        wait_for(lambda: self.run("sacctmgr", "-n", "show", "qos", check=False), "slurmdbd")
        self.run("sacctmgr", "-i", "add", "cluster", "test")
        self.run("sacctmgr", "-i", "add", "account", "research")
        self.run("sacctmgr", "-i", "add", "user", OWNER, "account=research")

    def _daemon(self, *command: str) -> None:
        subprocess.run([*self._inside, *command], check=True, env={"PATH": _PATH})

    def start_agent(self, node: str, rebooted: bool = False) -> None:
        self._daemon("slurmd", "-N", node, *["-b"] * rebooted)

    def stop_agent(self, node: str) -> None:
        pid = (self.path / f"slurmd-{node}.pid").read_text().strip()
        self._daemon("sh", "-c", 'kill -9 "$1"', "-", pid)

    def set_agent(self, node: str, is_up: bool) -> None:
        self.start_agent(node, rebooted=True) if is_up else self.stop_agent(node)

    def clear(self) -> None:
        """Remove every job, reservation and file of a job's, so that another test can begin."""
        self.run("scancel", f"--user={OWNER}")
        wait_for(lambda: not self.run("squeue", "-h"), "the end of Slurm's jobs")
        for name in re.findall(r"ReservationName=\S+", self.run("scontrol", "show", "reservation")):
            self.run("scontrol", "delete", name)
        for path in self.work.iterdir():
            path.unlink()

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
        return self.run(*as_user(OWNER), "sbatch", "--parsable", f"--chdir={self.work}", *options)


def as_user(name: str) -> list[str]:
    """Return the words that run a command as this user."""
    return ["setpriv", f"--reuid={name}", f"--regid={pwd.getpwnam(name).pw_gid}", "--clear-groups"]
