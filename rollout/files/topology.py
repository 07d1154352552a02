"""Assigns devices to pods by the blocks in Slurm's `topology.conf` or `topology.yaml`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from rollout.files import ranges
from rollout.files.limits import LARGEST_YAML, MOST_ROWS
from rollout.files.listing import Listing
from rollout.files.text import read_text
from rollout.files.yaml_file import YamlFile
from rollout.model.errors import InputError
from rollout.model.platform import Kind
from rollout.model.text import some

_SETTING = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')
_HOSTS = re.compile(r"(?:[^,\[\s]|\[[^\[\]]*\]?)+")  # between the commas outside brackets

Block = tuple[str, str, str]  # its place in the file, its name and its host list


class _Block(BaseModel):
    block: str
    nodes: str | None = None


class _Blocks(BaseModel):
    blocks: list[_Block] = []


class _Topology(BaseModel):
    cluster_default: bool = False
    block: _Blocks | None = None


class _Topologies(BaseModel):
    topologies: list[_Topology]


def read_topology(path: Path) -> dict[str, str]:
    """Return the name of each node's block."""
    blocks = list(_from_yaml(path) if path.suffix in (".yaml", ".yml") else _from_conf(path))
    lists, total = [], 0
    for place, name, hosts in blocks:
        for each in _HOSTS.findall(hosts):
            try:
                total += ranges.size_of(each)
            except ValueError as error:
                raise InputError(f"{place}: {error}") from None
            lists.append((place, name, each))
    if total > MOST_ROWS:
        raise InputError(f"{path}: it stands for over {MOST_ROWS:,} nodes. Check its ranges.")
    block_of: dict[str, str] = {}
    for place, name, each in lists:
        for node in ranges.expand(each):
            if "[" in node or "]" in node:
                raise InputError(f"{place}: {each} is not a host list. Write it like n[01-18].")
            if block_of.setdefault(node, name) != name:
                raise InputError(f"{place}: {node} is in {block_of[node]} too. Keep it in one.")
    if not block_of:
        raise InputError(f"{path}: no block has nodes. It needs `BlockName=b1 Nodes=n[01-18]`.")
    return block_of


def _from_conf(path: Path) -> Iterator[Block]:
    carried, first = "", 1
    for line, written in enumerate([*read_text(path, LARGEST_YAML).splitlines(), ""], start=1):
        text = carried + written.partition("#")[0].strip()
        if text.endswith("\\"):
            carried = text[:-1]
            continue
        if text.lower().startswith("include "):
            raise InputError(f"{path}:{line}: Include is not followed. Name that file instead.")
        settings = {key.lower(): quoted or bare for key, quoted, bare in _SETTING.findall(text)}
        if name := settings.get("blockname"):
            yield f"{path}:{first}", name, settings.get("nodes", "")
        carried, first = "", line + 1


def _from_yaml(path: Path) -> Iterator[Block]:
    file = YamlFile(path, list_as="topologies")
    with_blocks = [(i, t) for i, t in enumerate(file.parse(_Topologies).topologies) if t.block]
    chosen = [(i, t) for i, t in with_blocks if t.cluster_default] or with_blocks
    if len(chosen) > 1:
        raise InputError(f"{path}: several topologies have blocks. Mark one `cluster_default`.")
    for index, topology in chosen:
        for number, block in enumerate(topology.block.blocks if topology.block else ()):
            place = file.place(("topologies", index, "block", "blocks", number))
            yield place, block.block, block.nodes or ""


def place_in_pods(listing: Listing, block_of: dict[str, str]) -> None:
    """Set each device's pod from its block.

    Slurm doesn't list switches or power shelves, so each of those joins the trays in its rack.
    """
    in_rack: dict[tuple[str, str], set[str]] = defaultdict(set)
    others = []
    for line, cells in listing.rows:
        if cells["kind"].lower() != Kind.COMPUTE:
            others.append((line, cells))
        elif not (block := block_of.get(node := cells.get("node") or cells["name"])):
            if not cells.get("pod"):
                listing.problems.add(line, f"no block has the node {node}. Add it, or give a pod.")
        elif cells.get("pod") not in (None, "", block):
            listing.problems.add(line, f"pod: {node} is in the block {block}. Make them agree.")
        else:
            cells["pod"] = block
            in_rack[cells["fabric"], cells["rack"]].add(block)
    for line, cells in others:
        blocks = sorted(in_rack[cells["fabric"], cells["rack"]])
        if not cells.get("pod") and len(blocks) != 1:
            has = f"trays of {some(blocks)}" if blocks else "no tray of any block"
            listing.problems.add(line, f"the rack of {cells['name']} has {has}. Give its pod.")
        elif not cells.get("pod"):
            cells["pod"] = blocks[0]
    listing.rows = [(line, cells) for line, cells in listing.rows if cells.get("pod")]
