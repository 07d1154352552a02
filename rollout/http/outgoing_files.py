"""Reads the files that a remote call names, on the caller's machine."""

import hashlib
from pathlib import Path
from typing import Any

from rollout.files.limits import LARGEST_UPLOAD
from rollout.files.manifest import image_files
from rollout.files.netbox import NetBoxMapping
from rollout.files.netbox_api import fetch_to_send
from rollout.files.sources import is_address
from rollout.files.text import read_bytes
from rollout.files.yaml_file import load
from rollout.http.errors import TooLarge
from rollout.http.signatures import Signature
from rollout.model.errors import Invalid


async def outgoing_files(
    signature: Signature, arguments: dict[str, Any]
) -> dict[str, bytes | Path]:
    """Replace each path in `arguments` by its name and SHA-256. Return the contents, by SHA-256.

    Images stay on disk. Other files are small, and may be pipes that can be read only once.
    """
    contents: dict[str, bytes | Path] = {}

    def named(name: object, content: bytes | Path, sha256: str) -> dict[str, str]:
        contents[sha256] = content
        return {"name": str(name), "sha256": sha256}

    if "images" in arguments:
        found = image_files(Path(arguments["manifest"]), arguments["images"])
        for path in (path for path, _ in found.values() if path.stat().st_size > LARGEST_UPLOAD):
            raise TooLarge(f"{path}: it is over {LARGEST_UPLOAD >> 30} GiB. Add it on the server.")
        arguments["images"] = {key: named(p, p, sha256) for key, (p, sha256) in found.items()}
    for key in signature.files:
        if key == "images" or arguments[key] is None:
            continue
        if key == "source" and is_address(str(arguments[key])):
            name, raw = await _from_netbox(arguments)
            arguments["fetched_from"] = name
        else:
            name, raw = str(Path(arguments[key])), read_bytes(Path(arguments[key]))
        arguments[key] = named(name, raw, hashlib.sha256(raw).hexdigest())
    return contents


async def _from_netbox(arguments: dict[str, Any]) -> tuple[str, bytes]:
    if not arguments["netbox"]:
        raise Invalid("Only NetBox can be imported from a URL. Add --netbox with a mapping.")
    file = Path(arguments["netbox"])
    mapping = load(file, NetBoxMapping)
    return await fetch_to_send(arguments["source"], mapping, file.parent, not arguments["topology"])
