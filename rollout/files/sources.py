"""Reads the devices for `inventory import`, from a table, a NetBox export or NetBox's API."""

from pathlib import Path

from rollout.files import netbox
from rollout.files.listing import Listing, read_listing
from rollout.files.topology import place_in_pods, read_topology
from rollout.files.yaml_file import load
from rollout.model.errors import InputError


def is_address(source: str) -> bool:
    return source.startswith(("https://", "http://"))


def read_devices(
    source: str,
    mapping_file: Path | None,
    topology: Path | None,
    sheet: str | None,
    fetched_from: str | None = None,
) -> Listing:
    block_of = read_topology(topology) if topology else None
    if mapping_file:
        mapping = load(mapping_file, netbox.NetBoxMapping)
        if is_address(source):
            from rollout.files.netbox_api import fetch

            listing = fetch(source, mapping, mapping_file.parent, not block_of)
        elif fetched_from:
            from rollout.files.netbox_api import read_fetched

            listing = read_fetched(Path(source), fetched_from, mapping, not block_of)
        else:
            listing = netbox.read_export(Path(source), mapping, sheet, not block_of)
    elif is_address(source) or fetched_from:
        raise InputError("Only NetBox can be imported from a URL. Add --netbox with a mapping.")
    else:
        listing = read_listing(Path(source), sheet, not block_of)
    if block_of:
        place_in_pods(listing, block_of)
    if mapping_file:
        netbox.share_platforms(listing)
    return listing
