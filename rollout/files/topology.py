"""Assigns devices to pods by the blocks in Slurm's `topology.conf` or `topology.yaml`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from rollout.files import ranges
from rollout.files.limits import LARGEST_TABLE, LARGEST_YAML, MOST_ROWS
from rollout.files.listing import Listing, is_switch
from rollout.files.text import read_text
from rollout.files.yaml_file import YamlFile
from rollout.model.errors import InputError
from rollout.model.platform import Kind
from rollout.model.text import some

_SETTING = re.compile(r'\b(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')
_HOSTS = re.compile(r"(?:[^,\[\s]|\[[^\[\]]*\]?)++")  # between the commas outside brackets
# NVIDIA's topograph numbers its blocks by position, and names each one's NVLink domain like this.
_DOMAIN_COMMENT = re.compile(r"#\s*([^\s=]+)\s*=\s*(\S+)")


class Block(NamedTuple):
    place: str  # in the file
    name: str
    pod: str
    hosts: str
    topology: str = ""
    is_default: bool = False  # its topology is the cluster's default


class _Block(BaseModel):
    block: str
    nodes: str | None = None


class _Blocks(BaseModel):
    blocks: list[_Block] = []


class _Topology(BaseModel):
    topology: str | None = None
    cluster_default: bool = False
    block: _Blocks | None = None


class _Topologies(BaseModel):
    topologies: list[_Topology]


def read_topology(path: Path) -> dict[str, Block]:
    """Return each node's block. The topologies of a file that has several are merged."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    blocks = list(_from_yaml(path)) if is_yaml else _from_conf(path)
    _check_size(path, blocks)
    merged = _merged(sorted(blocks, key=lambda block: not block.is_default))
    if not merged:
        raise InputError(f"{path}: no block has nodes. It needs `BlockName=b1 Nodes=n[01-18]`.")
    uses = Counter(pod for pod, _ in {(block.pod, block.topology) for block, _ in merged})
    block_of: dict[str, Block] = {}
    owners: dict[str, Block] = {}
    for block, nodes in merged:
        if uses[block.pod] > 1 and not block.is_default:
            block = block._replace(pod=f"{block.topology}-{block.pod}")
        if (owner := owners.setdefault(block.pod, block)).topology != block.topology:
            problem = f"{owner.place} gives a pod named {block.pod} too. Rename one block."
            raise InputError(f"{block.place}: {problem}")
        block_of |= dict.fromkeys(nodes, block)
    return block_of


def _check_size(path: Path, blocks: list[Block]) -> None:
    nodes = size = 0
    for block in blocks:
        for hosts in _HOSTS.finditer(block.hosts):
            try:
                nodes, size = nodes + ranges.size_of(hosts[0]), size + ranges.bytes_of(hosts[0])
            except ValueError as error:
                raise InputError(f"{block.place}: {error}") from None
            if nodes > MOST_ROWS or size > LARGEST_TABLE:
                most = f"{MOST_ROWS:,} nodes" if nodes > MOST_ROWS else f"{LARGEST_TABLE >> 20} MiB"
                raise InputError(f"{path}: it stands for over {most}. Check its ranges.")


def _nodes(block: Block) -> Iterator[str]:
    for hosts in _HOSTS.findall(block.hosts):
        for node in ranges.expand(hosts):
            if "[" in node or "]" in node:
                problem = f"{hosts} is not a host list. Write it like n[01-18]."
                raise InputError(f"{block.place}: {problem}")
            yield node


def _merged(blocks: list[Block]) -> list[tuple[Block, set[str]]]:
    """Return the blocks that become pods, with their nodes.

    A block is left out if another topology has the same one, or the default topology has any of
    its nodes. The default topology's blocks must come first.
    """
    merged: list[tuple[Block, set[str]]] = []
    owners: dict[str, tuple[Block, set[str]]] = {}
    for block in blocks:
        nodes = set(_nodes(block))
        taken = sorted(nodes & owners.keys())
        if not block.is_default and any(owners[node][0].is_default for node in taken):
            continue
        for node in taken:
            other, its_nodes = owners[node]
            if other.topology != block.topology and its_nodes == nodes:
                break
            if other.topology != block.topology:
                raise InputError(
                    f"{block.place}: {node} is in {other.name} of {other.topology} too, with other "
                    "nodes. Mark the topology whose blocks are whole pods `cluster_default`."
                )
            if other.pod != block.pod:
                raise InputError(f"{block.place}: {node} is in {other.name} too. Keep it in one.")
        else:
            merged += [(block, nodes)] if nodes else []
            owners |= dict.fromkeys(nodes, (block, nodes))
    return merged


def _from_conf(path: Path) -> list[Block]:
    blocks, carried, first = [], "", 1
    comments: dict[str, dict[str, int]] = defaultdict(dict)
    for line, written in enumerate([*read_text(path, LARGEST_YAML).splitlines(), ""], start=1):
        if comment := _DOMAIN_COMMENT.fullmatch(written.strip()):
            comments[comment[1]][comment[2]] = line
        text = carried + written.partition("#")[0].strip()
        if text.endswith("\\"):
            carried = text[:-1]
            continue
        if text.lower().startswith("include "):
            raise InputError(f"{path}:{line}: Include is not followed. Name that file instead.")
        settings = {key.lower(): quoted or bare for key, quoted, bare in _SETTING.findall(text)}
        if (name := settings.get("blockname")) and settings.get("nodes"):
            blocks.append(Block(f"{path}:{first}", name, name, settings["nodes"]))
        carried, first = "", line + 1
    return list(_named_by_domain(path, blocks, comments))


def _named_by_domain(
    path: Path, blocks: list[Block], comments: dict[str, dict[str, int]]
) -> Iterator[Block]:
    """Name each block's pod as its comment says. Blocks of one domain then form one pod."""
    plain = {block.name for block in blocks if block.name not in comments}
    for block in blocks:
        domains = comments.get(block.name, {})
        for domain, line in domains.items():
            if domain != block.pod and block.pod in domains:
                problem = f"{block.name} is named {block.pod} too. Keep one comment."
                raise InputError(f"{path}:{line}: {problem}")
            if domain in plain:
                raise InputError(f"{path}:{line}: another block is named {domain}. Rename one.")
            block = block._replace(pod=domain)
        yield block


def _from_yaml(path: Path) -> Iterator[Block]:
    file = YamlFile(path, list_as="topologies")
    topologies = file.parse(_Topologies).topologies
    default = next((each for each in topologies if each.cluster_default and each.block), None)
    names = set()
    for index, each in enumerate(topologies):
        if (name := each.topology or f"topology{index + 1}") in names:
            raise file.error(("topologies", index), f"{name} is listed twice. Rename one.")
        names.add(name)
        for number, block in enumerate(each.block.blocks if each.block else ()):
            place = file.place(("topologies", index, "block", "blocks", number))
            yield Block(place, block.block, block.block, block.nodes or "", name, each is default)


def place_in_pods(listing: Listing, block_of: dict[str, Block]) -> None:
    """Set each device's pod from its block.

    Slurm doesn't list switches or power shelves, so each of those joins the trays in its rack.
    """
    in_rack: dict[tuple[str, str], set[str]] = defaultdict(set)
    others = []
    for line, cells in (row for row in listing.rows if not is_switch(row[1])):
        if cells["kind"].lower() != Kind.COMPUTE:
            others.append((line, cells))
        elif not (block := block_of.get(node := cells.get("node") or cells["name"])):
            if not cells.get("pod"):
                listing.problems.add(line, f"no block has the node {node}. Add it, or give a pod.")
        elif cells.get("pod") not in (None, "", block.pod, block.name):
            listing.problems.add(line, f"pod: {node} is in the block {block.pod}. Make them agree.")
        else:
            cells["pod"] = cells.get("pod") or block.pod
            in_rack[cells["fabric"], cells["rack"]].add(cells["pod"])
    for line, cells in others:
        blocks = sorted(in_rack[cells["fabric"], cells["rack"]])
        if not cells.get("pod") and len(blocks) != 1:
            has = f"trays of {some(blocks)}" if blocks else "no tray of any block"
            listing.problems.add(line, f"the rack of {cells['name']} has {has}. Give its pod.")
        elif not cells.get("pod"):
            cells["pod"] = blocks[0]
    listing.rows = [row for row in listing.rows if row[1].get("pod") or is_switch(row[1])]
    listing.has_pods_from_blocks = True
