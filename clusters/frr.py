"""A small Clos fabric of FRR routers, each in namespaces of its own, and traffic across it."""

import ctypes
import itertools
import json
import shutil
import socket
import struct
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from clusters import NotInstalledError, wait_for
from rollout.processes import child_process

LEAVES = ("leaf-1", "leaf-2")
FIRST_VERSION = "1.0"

_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_INIT = "/usr/lib/frr/frrinit.sh"
_DAEMONS = """\
bgpd=yes
vtysh_enable=yes
zebra_options="-A 127.0.0.1"
bgpd_options="-A 127.0.0.1"
watchfrr_options="-i 1"
"""
_PACKET = struct.Struct("!Q992x")
_PORT, _FLOWS = 4791, 200  # each flow has its own destination, which picks its spine
_SO_RCVBUFFORCE = 33


def image_of(version: str) -> str:
    """Return an installer. It stops forwarding for a moment, as reloading a switch's chip does."""
    forward = "echo {} > /proc/sys/net/ipv4/ip_forward"
    steps = [forward.format(0), "sleep 0.5", f"echo {version} > /var/lib/switch/release"]
    return "\n".join(["#!/bin/sh -e", *steps, forward.format(1), ""])


@dataclass
class Packets:
    """This counts numbered packets. It is complete once the traffic has stopped."""

    sent: int = 0
    received: Counter[int] = field(default_factory=Counter)

    @property
    def lost(self) -> int:
        return self.sent - len(self.received)


class Clos(ExitStack):
    """Two leaves are each cabled to every spine. `ssh` is a program that stands in for ssh."""

    def __init__(self, planes: int, spines_in_a_plane: int) -> None:
        super().__init__()
        if not (Path(_INIT).exists() and shutil.which("ip", path=_PATH)):
            raise NotInstalledError("FRR is not installed: run `make clusters`")
        self.spines = {
            f"spine-{plane}-{number}": str(plane)
            for plane in range(1, planes + 1)
            for number in range(1, spines_in_a_plane + 1)
        }
        self._keepers: dict[str, int] = {}
        with ExitStack() as stack:
            self._path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="frr-")))
            self.ssh = self._path / "ssh"
            self.ssh.write_text(f'#!/bin/sh\nexec sh {self._path}/"$1"/enter "$2"\n')
            self.ssh.chmod(0o755)
            for name in (*LEAVES, *self.spines):
                self._isolate(stack, name)
            self._cable_and_start()
            self.await_paths(len(self.spines))
            self.enter_context(stack.pop_all())

    def run(self, switch: str, script: str) -> str:
        done = subprocess.run([self.ssh, switch, script], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{switch}: {script}: {done.stdout}{done.stderr}")
        return done.stdout

    def paths(self) -> list[int]:
        """Return through how many spines each leaf's kernel sends to the other leaf."""
        shown = (
            json.loads(self.run(leaf, f"ip -json route show 10.0.{far}.0/24"))
            for leaf, far in zip(LEAVES, (2, 1), strict=True)
        )
        return [len(routes[0].get("nexthops", routes)) if routes else 0 for routes in shown]

    def await_paths(self, number: int) -> None:
        wait_for(lambda: self.paths() == [number, number], f"{number} paths between the leaves")

    def _isolate(self, stack: ExitStack, name: str) -> None:
        """Give a switch its own network, processes and FRR folders. They end when we do."""
        folder = self._path / name
        folder.mkdir()
        own = ("/etc/frr", "/run", "/var/lib", "/var/log", "/var/tmp")
        steps = [f"mount -t tmpfs tmpfs {each}" for each in own]
        steps += ["install -d -o frr -g frr /run/frr /var/lib/frr /var/log/frr /var/lib/switch"]
        steps += [f"echo {FIRST_VERSION} > /var/lib/switch/release", "ip link set lo up"]
        settings = {"ip_forward": 1, "conf/all/rp_filter": 0, "conf/default/rp_filter": 0}
        steps += [f"echo {value} > /proc/sys/net/ipv4/{key}" for key, value in settings.items()]
        script = " && ".join([*steps, "echo up", "sleep 9d; :"])  # the shell reaps the daemons
        isolated = ["unshare", "-n", "-p", "--fork", "--kill-child", "--mount-proc"]
        command = ["setpriv", "--pdeathsig", "KILL", *isolated, "sh", "-c", script]
        log = stack.enter_context((folder / "log").open("wb"))
        keeper = stack.enter_context(child_process(command, subprocess.PIPE, log, {"PATH": _PATH}))
        stack.callback(keeper.kill)
        if not (keeper.stdout and keeper.stdout.readline()):
            raise NotInstalledError(f"FRR needs namespaces: {Path(log.name).read_text()}")
        self._keepers[name], spaces = keeper.pid, f"/proc/{keeper.pid}/ns"
        enter = f"nsenter --net={spaces}/net --mount={spaces}/mnt --pid={spaces}/pid_for_children"
        (folder / "enter").write_text(f'export PATH={_PATH}\nexec {enter} sh -c "$1"\n')

    def _cable_and_start(self) -> None:
        steps: dict[str, list[str]] = {name: [] for name in self._keepers}
        bgp: dict[str, list[str]] = {name: [] for name in self._keepers}
        for (i, leaf), (j, spine) in itertools.product(
            enumerate(LEAVES, start=1), enumerate(self.spines, start=1)
        ):
            near, far = (
                ["name", f"swp{port}", "netns", str(self._keepers[name])]
                for name, port in ((leaf, j), (spine, i))
            )
            cable = ["ip", "link", "add", *near, "type", "veth", "peer", *far]
            subprocess.run(cable, check=True, env={"PATH": _PATH})
            for name, port, end in ((leaf, j, 0), (spine, i, 1)):
                steps[name] += [f"ip addr add 10.{i}.{j}.{end}/31 dev swp{port}"]
                steps[name] += [f"ip link set swp{port} up"]
                bgp[name] += [f"neighbor 10.{i}.{j}.{1 - end} peer-group fabric"]
        for number, name in enumerate(self._keepers, start=1):
            lines = ["frr defaults datacenter", f"router bgp {65000 + min(number, 3)}"]
            lines += [f"bgp router-id 10.255.0.{number}", "neighbor fabric peer-group"]
            # A busy machine must not look like a dead neighbour.
            lines += ["neighbor fabric remote-as external", "neighbor fabric timers 10 60"]
            lines += ["neighbor fabric timers connect 1", *bgp[name]]
            if name in LEAVES:
                steps[name] += [f"ip addr add 10.0.{number}.1/24 dev lo"]
                lines += ["address-family ipv4 unicast", f"network 10.0.{number}.0/24"]
            files = {"frr.conf": "\n".join(lines), "daemons": _DAEMONS}
            files["vtysh.conf"] = "service integrated-vtysh-config"
            steps[name] += [f"echo '{text}' > /etc/frr/{file}" for file, text in files.items()]
            steps[name] += ["chown -R frr:frr /etc/frr", f"{_INIT} start > /var/log/start 2>&1"]
        with ThreadPoolExecutor(len(steps)) as pool:
            list(pool.map(self.run, steps, map(" && ".join, steps.values())))

    def _socket_on(self, leaf: str, address: tuple[str, int]) -> socket.socket:
        def open_inside() -> socket.socket:
            with open(f"/proc/{self._keepers[leaf]}/ns/net") as space:
                if ctypes.CDLL(None).setns(space.fileno(), 0):
                    raise OSError(f"can't enter the network of {leaf}")
            opened = socket.socket(type=socket.SOCK_DGRAM)
            opened.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**26)
            opened.bind(address)
            opened.setblocking(False)
            return opened

        with ThreadPoolExecutor(1) as pool:  # the thread that has moved there ends with the pool
            return self.enter_context(pool.submit(open_inside).result())

    @contextmanager
    def traffic(self) -> Iterator[Packets]:
        """Send about a thousand numbered packets a second each way, until the block ends."""
        packets, is_over = Packets(), threading.Event()
        senders = [self._socket_on(leaf, (f"10.0.{n}.1", 0)) for n, leaf in enumerate(LEAVES, 1)]
        receivers = [self._socket_on(leaf, ("", _PORT)) for leaf in LEAVES]

        def receive() -> bool:
            for receiver in receivers:
                with suppress(BlockingIOError):
                    while True:
                        packets.received.update(_PACKET.unpack(receiver.recv(_PACKET.size)))
            return not packets.lost

        def send() -> None:
            while not is_over.wait(0.01):
                for number in range(packets.sent, packets.sent + 20):
                    side, flow = number % 2, number // 2 % _FLOWS
                    to = (f"10.0.{2 - side}.{flow + 2}", _PORT)
                    with suppress(OSError):  # with no route, it is lost
                        senders[side].sendto(_PACKET.pack(number), to)
                packets.sent += 20
                receive()

        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(send)
            try:
                yield packets
            finally:
                is_over.set()
            sending.result()
        with suppress(TimeoutError):
            wait_for(receive, "the last packets", seconds=1)
