"""Emulate a device's operating system over real SSH and SFTP. No real command is run."""

import asyncio
import shlex
import uuid
from pathlib import Path

import asyncssh

from rollout.emulator import packages, sessions, updates
from rollout.emulator.faults import Fault
from rollout.emulator.hardware import Tray
from rollout.emulator.nvos import INSTALLS

# Real seconds between checks on a burn. It is short, since a burn is brief at a high speed.
_POLL = 0.02


class Host:
    def __init__(self, tray: Tray, disk: Path) -> None:
        self._tray = tray
        self._disk = disk
        for folder, _, _ in INSTALLS.values():
            (disk / folder).mkdir(parents=True, exist_ok=True)

    async def listen(self) -> int:
        self._acceptor = await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=lambda: _SshServer(self._tray),
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            process_factory=self._run,
            sftp_factory=lambda channel: _SftpServer(channel, chroot=bytes(self._disk)),
            config=None,
        )
        return self._acceptor.get_port()

    def change_key(self) -> None:
        self._acceptor.update(server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")])

    def close(self) -> None:
        self._acceptor.close()

    async def _run(self, process: "asyncssh.SSHServerProcess[str]") -> None:
        self._tray.world.timeline.catch_up()
        words = shlex.split(process.command or "")
        code, output = await self._command(words[2:] if words[:2] == ["sudo", "-n"] else words)
        process.stdout.write(output + "\n")
        process.exit(code)

    async def _command(self, words: list[str]) -> tuple[int, str]:
        tray = self._tray
        names = [name for name, part in tray.parts.items() if part.controller == "host"]
        cards = {f"/dev/mst/{name.lower()}_pciconf0": name for name in names}
        match words:
            case ["cat", *files] if all(file.startswith("/sys/class/dmi/id/") for file in files):
                dmi = {"product_uuid": tray.uuid, "board_serial": f"B{tray.serial}"}
                return 0, "\n".join(dmi.get(Path(file).name, "N/A") for file in files)
            case ["mst", "start"]:
                return 0, "Starting MST (Mellanox Software Tools) driver set"
            case ["mst", "status", "-v"]:
                rows = [
                    f"{tray.parts[name].family.name}(rev:0)  {path}{function}  0000:03:00.0"
                    for path, name in cards.items()
                    for function in ("", ".1")
                ]
                return 0, "\n".join(["PCI devices:", "DEVICE_TYPE  MST  PCI", *rows])
            case ["pgrep", "-x", "flint"]:
                return (0, "4242") if tray.is_writing("host") else (1, "")
            case ["flint", "-d", card, "q"] if card in cards:
                return 0, self._query(cards[card])
            case ["flint", "-i", file, "q"] if entry := self._image(file):
                return 0, f"FW Version:  {entry.version}\nPSID:  MT_{entry.part}"
            case ["flint", "-d", card, "--yes", "-i", file, "b"] if card in cards and (
                entry := self._image(file)
            ):
                return await self._burn(cards[card], entry)
            case [
                "nvidia-smi",
                "--query-gpu=index,fabric.state,fabric.status,fabric.clusterUuid",
                _,
            ]:
                return 0, self._fabric()
        return 127, f"-E- can't run {shlex.join(words)}"

    def _image(self, file: str) -> packages.Entry | None:
        return packages.read_image(self._disk / Path(file).name)

    def _query(self, card: str) -> str:
        part = self._tray.parts[card]
        psid = "OTHER" if self._tray.has(Fault.OTHER_PSID) else part.family.name
        versions = f"FW Version:  {part.active.version}"
        if part.inactive.state == "PendingActivation":
            versions = (
                f"FW Version:  {part.inactive.version}\nFW Version(Running):  {part.active.version}"
            )
        return f"Image type:  FS5\n{versions}\nPSID:  MT_{psid}"

    async def _burn(self, card: str, entry: packages.Entry) -> tuple[int, str]:
        """Write an image to a card as flint does. The write goes on if the connection is lost."""
        tray = self._tray
        if tray.has(Fault.BURN_FAILS) or tray.is_writing("host"):
            return 1, "-E- Burning FS5 image failed: Flash write failed"
        task = updates.begin(tray, updates.unsigned(tray, entry, "host", only=card))
        while task.state == "Running" and tray.tasks.get(task.id) is task:
            await asyncio.sleep(_POLL)
            tray.world.timeline.catch_up()
        return (
            (0, "-I- To load new FW, reboot.")
            if task.state == "Completed"
            else (1, "-E- Timed out")
        )

    def _fabric(self) -> str:
        tray = self._tray
        is_misplaced = tray.upgraded and tray.has(Fault.JOINS_OTHER_CLUSTER)
        cluster = uuid.uuid5(uuid.NAMESPACE_DNS, tray.name if is_misplaced else tray.pod.name)
        state = f"Completed, Success, {cluster}"
        if tray.lost_fabric or (tray.upgraded and tray.has(Fault.FABRIC_NEVER_READY)):
            state = f"In Progress, N/A, {uuid.UUID(int=0)}"
        return "\n".join(f"{index}, {state}" for index in range(tray.gpus))


class _SshServer(asyncssh.SSHServer):
    """This checks passwords, and drops connections while the host is not booted."""

    def __init__(self, tray: Tray) -> None:
        self._tray = tray

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._tray.world.timeline.catch_up()
        if not self._tray.booted:
            conn.abort()

    def password_auth_supported(self) -> bool:
        return True

    def validate_password(self, username: str, password: str) -> bool:
        return sessions.accepts(self._tray, username, password)


class _SftpServer(asyncssh.SFTPServer):
    """This SFTP server refuses symbolic links, which could lead out of the device's folder."""

    def symlink(self, oldpath: bytes, newpath: bytes) -> None:
        raise asyncssh.SFTPOpUnsupported("no links here")
