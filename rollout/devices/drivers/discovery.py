"""Find what a controller offers by following links from its service root.

No id or path is assumed. Each resource is recognised by what it says and by what links to it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from rollout.devices.drivers.components import Components, name_components, stamps_of
from rollout.devices.drivers.floors import read_floors
from rollout.devices.drivers.leaks import find_leaks
from rollout.devices.drivers.redfish import ROOT, Reader, field_at, id_of, link_at, links_at, uri_of
from rollout.devices.errors import RefusedError
from rollout.devices.transport.http import Resource, dig, objects_at, text_at
from rollout.model.controller import BOOT_PROGRESS, CHASSIS_RESET, SYSTEM_RESET
from rollout.model.device import prefix_of
from rollout.model.dialect import choose
from rollout.model.discovery import Action, Discovery, UpdateService, same_uri
from rollout.model.platform import Kind, Platform, TrayProfile

_ENCLOSURES = ("RackMount", "Shelf", "Sled", "Blade", "StandAlone", "Drawer", "Enclosure")
_PARTS = ("Component", "Module", "Card", "Zone", "StorageEnclosure")
_NO_SERIAL = re.compile(r"n/?a|none|null|unknown|default string|to be filled.*|not .*", re.I)
_PLACEHOLDER = re.compile(r"[0x]*|\$.*|0?1234567890?")  # used only if there is nothing better
SHARED_BY_A_RACK = "CBC_*"  # cable cartridges
_POWERS = re.compile(r"(Reset|Cycle)$")
# Resets that restore settings are not power actions, and must never be offered as one.
_WIPES = re.compile(r"Config|Default|Factory|DB")
# A chassis with one of these can block an update, so every check reads it.
_GUARD_KEYS = ("BackgroundCopyStatus", "HardwareWriteProtectEnable", "HardwareWriteProtected")
_OTHER_MANAGERS = ("Service", "FabricManager", "EnclosureManager", "RackManager")
# This reaches `Oem.VENDOR.Actions.Oem`, and stops the search from walking a whole reply.
_DEEPEST_ACTIONS = 4


async def discover(
    reader: Reader, platform: Platform, kind: Kind, serial: str | None = None
) -> tuple[Discovery, Components]:
    """Return what the controller offers, and its components. `serial` is the one on record."""
    profile, root = platform.profile_of(kind), await reader.redfish.get(ROOT)
    tray = profile if isinstance(profile, TrayProfile) else TrayProfile(targets={})
    reader.expand = dig(root, "ProtocolFeaturesSupported", "ExpandQuery", "NoLinks") is True
    collections = {key: link_at(root, key) for key in ("Systems", "Managers", "Chassis")}
    systems, managers, chassis = [await reader.members_if_offered(c) for c in collections.values()]
    task_service = await reader.follow(root, "Tasks") or await reader.follow(root, "TaskService")
    collections["Tasks"] = link_at(task_service, "Tasks")
    service = await reader.follow(root, "UpdateService")
    members = await reader.members_if_offered(link_at(service, "FirmwareInventory"))

    hosts = _among(systems, [tray.system]) or _hosts(root, systems)
    host = hosts[0] if hosts else None
    manager = next(iter(_among(managers, [tray.manager])), None) or _manager(root, host, managers)
    serial_sources = _serial_sources(host, manager, chassis)
    said = _vendor_strings(root, service, host, manager, serial_sources)
    dialect = choose(platform.dialects, said)
    preferred = getattr(dialect, kind).identity
    serial_sources = [
        c for c in chassis if preferred and fnmatchcase(id_of(c), preferred)
    ] + serial_sources
    identity = _identity(serial_sources, [*chassis, *systems], serial)
    own_chassis = [
        each for each in [identity, *serial_sources] if each and each in chassis
    ] or chassis[:1]
    host_chassis = tuple(dict.fromkeys(map(uri_of, own_chassis)))

    dpus = [system for system in systems if text_at(system, "SystemType") == "DPU"]
    baseboards = [system for system in systems if system not in hosts + dpus]
    processors, lists_processors, gpus = await _processors(reader, [*baseboards, *hosts[:1]])
    with_gpus = [s for s in baseboards if same_uri(link_at(s, "Processors"), processors)]
    baseboards = with_gpus or baseboards
    not_hmcs = [manager, *_managers_of(dpus, managers)]
    hmc = _gpu_manager(baseboards, [each for each in managers if each not in not_hmcs])
    if hmc and baseboards and not processors:  # its GPUs belong there, so they are missing
        processors = link_at(baseboards[0], "Processors")
    components = name_components(members, managers, systems, dialect)
    hmc_image = link_at(hmc, "Links", "ActiveSoftwareImage")
    is_on = text_at(host, "PowerState") == "On"
    boot_fields = (BOOT_PROGRESS, getattr(dialect, kind).boot_field)
    found = Discovery(
        said=said,
        expand=reader.expand and not reader.expand_broke,
        collections={name: uri for name, uri in collections.items() if uri},
        systems=tuple(map(uri_of, systems)),
        managers=tuple(map(uri_of, managers)),
        chassis=tuple(map(uri_of, chassis)),
        hosts=tuple(map(uri_of, hosts)),
        manager=manager and uri_of(manager),
        identity=identity and uri_of(identity),
        host_chassis=host_chassis,
        bios=link_at(host, "Bios"),
        actions=await _actions(reader, [*systems, *managers, *chassis], host_chassis),
        was_on=is_on or host is None,
        boot_shown={field: field_at(host, field) for field in boot_fields if field and is_on},
        gpu_manager=hmc and uri_of(hmc),
        gpu_manager_image=hmc_image if _among(members, [hmc_image]) else None,
        gpu_baseboard=_gpu_baseboard(hmc, baseboards, chassis),
        processors=processors,
        lists_processors=lists_processors,
        lists_nvlinks=bool(await nvlinks_of(reader, gpus[0])) if gpus else None,
        guards=tuple(uri_of(c) for c in chassis if any(map(_nvidia(c).__contains__, _GUARD_KEYS))),
        leaks=await find_leaks(reader, chassis, tray.leak_detectors),
        update=service and update_service_of(service),
        stageable=tuple(name for name, c in components.items() if c.stageable and not c.ids),
        stamps=stamps_of(components),
        **await read_floors(reader, chassis, components),
        **(_aliases(components) if dialect.stable_ids else {}),
    )
    unknown = [uri for uri in (profile.resources if profile else ()) if found.has(uri) is None]
    named = {uri: await reader.redfish.find(uri) is not None for uri in unknown}
    return found.model_copy(update={"named": named}), components


def _nvidia(resource: Resource) -> Resource:
    oem = dig(resource, "Oem", "Nvidia")
    return oem if isinstance(oem, dict) else {}


def _among(resources: Sequence[Resource], uris: Iterable[str | None]) -> list[Resource]:
    return [each for uri in uris for each in resources if same_uri(uri_of(each), uri)]


def _hosts(root: Resource, systems: list[Resource]) -> list[Resource]:
    """Return the systems that look most like the host, rather than a GPU baseboard or a DPU."""
    serving = link_at(root, "Links", "ManagerProvidingService")

    def host_score(system: Resource) -> tuple[bool, ...]:
        return (
            any(action.name == SYSTEM_RESET for action in actions_of(system)),
            text_at(system, "SystemType") != "DPU",
            any(same_uri(serving, link) for link in links_at(system, "Links", "ManagedBy")),
            "Bios" in system or "Boot" in system or "BootProgress" in system,
        )

    best = max(map(host_score, systems), default=None)
    return [system for system in systems if host_score(system) == best]


def _manager(root: Resource, host: Resource | None, managers: list[Resource]) -> Resource | None:
    """Return the manager that is the host's BMC."""
    serving = _among(managers, [link_at(root, "Links", "ManagerProvidingService")])
    candidates = serving + _managers_of([host] if host else [], managers) + managers
    return next(filter(_is_a_controller, candidates), None)


def _managers_of(systems: list[Resource], managers: list[Resource]) -> list[Resource]:
    """Return the managers of these systems. Vendors link the two in either direction."""
    named = _among(managers, [uri for s in systems for uri in links_at(s, "Links", "ManagedBy")])
    claiming = [
        m for s in systems for m in managers if _links_to(m, "ManagerForServers", uri_of(s))
    ]
    return named + claiming


def _is_a_controller(manager: Resource) -> bool:
    return text_at(manager, "ManagerType") not in _OTHER_MANAGERS


def _links_to(resource: Resource, key: str, uri: str | None) -> bool:
    return any(same_uri(link, uri) for link in links_at(resource, "Links", key))


def _serial_sources(
    host: Resource | None, manager: Resource | None, chassis: list[Resource]
) -> list[Resource]:
    """List the resources that may carry the whole device's serial number, the likeliest first."""
    named = _among(chassis, links_at(host, "Links", "Chassis"))
    claiming = [c for c in chassis if not host or _links_to(c, "ComputerSystems", uri_of(host))]
    housing = _among(chassis, [link_at(manager, "Links", "ManagerInChassis")])
    enclosures = [c for c in named + claiming if text_at(c, "ChassisType") in _ENCLOSURES]
    wholes = [c for c in named + housing if text_at(c, "ChassisType") not in _PARTS]
    return [*enclosures, *wholes, *filter(None, [host]), *named, *housing]


def serial_of(resource: Resource | None) -> str | None:
    serial = text_at(resource, "SerialNumber")
    return None if serial is None or _NO_SERIAL.fullmatch(serial) else serial


def _identity(
    serial_sources: list[Resource], others: list[Resource], known: str | None
) -> Resource | None:
    """Choose the resource whose serial number identifies the device.

    A site may have recorded the serial number of any part, so a match with `known` comes first.
    """
    on_record = [each for each in serial_sources + others if known and serial_of(each) == known]
    own = [
        each for each in serial_sources + others if not fnmatchcase(id_of(each), SHARED_BY_A_RACK)
    ]
    unique = [each for each in serial_sources if not _PLACEHOLDER.fullmatch(serial_of(each) or "")]
    return next(filter(serial_of, on_record + [p for p in unique if p in own] + own), None)


def _vendor_strings(
    root: Resource,
    service: Resource | None,
    host: Resource | None,
    manager: Resource | None,
    serial_sources: list[Resource],
) -> dict[str, tuple[str, ...]]:
    """Collect the vendor, product and model strings by which a dialect is chosen."""
    oems = (dig(resource, "Oem") for resource in (root, service))
    said = {
        "vendor": [text_at(root, "Vendor")],
        "product": [text_at(root, "Product")],
        "oem": [key for oem in oems if isinstance(oem, dict) for key in oem],
        "manufacturer": [text_at(each, "Manufacturer") for each in [host, *serial_sources[:1]]],
        "model": [text_at(each, "Model") for each in [host, *serial_sources[:1]]],
        "manager_model": [text_at(manager, "Model")],
        "manager_id": [manager and id_of(manager)],
        "system_id": [host and id_of(host)],
    }
    return {key: tuple(dict.fromkeys(filter(None, values))) for key, values in said.items()}


def _gpu_manager(baseboards: list[Resource], managers: list[Resource]) -> Resource | None:
    """Return the HMC, which is the controller of the GPU baseboard."""
    others = list(filter(_is_a_controller, managers))
    return next(
        iter(_managers_of(baseboards, others) or (others if len(others) == 1 else [])), None
    )


def _gpu_baseboard(
    hmc: Resource | None, baseboards: list[Resource], chassis: list[Resource]
) -> str | None:
    """Return the URI of the chassis that stands for everything that the HMC manages."""
    linked = [link_at(hmc, "Links", "ManagerInChassis")]
    linked += [link for system in baseboards for link in links_at(system, "Links", "Chassis")]
    zones = [c for c in chassis if text_at(c, "ChassisType") == "Zone"]
    candidates = _among(zones, linked) + _among(chassis, linked) + zones
    return uri_of(candidates[0]) if hmc and candidates else None


def is_gpu(processor: Resource) -> bool:
    kind = text_at(processor, "ProcessorType")
    return kind == "GPU" or (kind in (None, "Accelerator") and "GPU" in id_of(processor))


async def _processors(
    reader: Reader, systems: list[Resource]
) -> tuple[str | None, bool, list[Resource]]:
    """Return the URI of the GPUs' collection, whether any processor is listed, and the GPUs."""
    uris = [uri for system in systems if (uri := link_at(system, "Processors"))]
    lists_any = False
    for uri in uris:
        processors = await reader.members_if_offered(uri)
        lists_any |= bool(processors)
        if gpus := list(filter(is_gpu, processors)):
            return uri, True, gpus
    return None, lists_any, []


async def nvlinks_of(reader: Reader, gpu: Resource) -> list[Resource]:
    ports = await reader.members_if_offered(link_at(gpu, "Ports"))
    return [
        port
        for port in ports
        if text_at(port, "PortProtocol") == "NVLink" or id_of(port).startswith("NVLink")
    ]


def actions_of(resource: Resource) -> list[Action]:
    """List a resource's power actions, standard and OEM, with any reset types listed there."""
    return [
        Action(
            name=name,
            owner=uri_of(resource),
            uri=target,
            info=text_at(action, "@Redfish.ActionInfo"),
            reset_types=_texts(action.get("ResetType@Redfish.AllowableValues")),
        )
        for name, action in _listed_actions(resource)
        if _POWERS.search(name) and not _WIPES.search(name)
        if (target := text_at(action, "target"))
    ]


def _listed_actions(holder: object, depth: int = 0) -> Iterator[tuple[str, Resource]]:
    """Yield every action, whether under `Actions`, under `Oem.VENDOR.Actions` or deeper still."""
    if not isinstance(holder, dict) or depth > _DEEPEST_ACTIONS:
        return
    for key, value in holder.items():
        if key.startswith("#") and isinstance(value, dict):
            yield key.removeprefix("#"), value
        elif depth or key in ("Actions", "Oem"):
            yield from _listed_actions(value, depth + 1)


def _texts(values: object) -> tuple[str, ...] | None:
    return tuple(map(str, values)) if isinstance(values, list) and values else None


async def with_reset_types(reader: Reader, action: Action) -> Action:
    """Fill in an action's reset types from its ActionInfo, if none are listed beside it."""
    if action.reset_types is not None or action.info is None:
        return action
    try:
        info = await reader.redfish.get(action.info)
    except RefusedError:
        return action
    listed = (p for p in objects_at(info, "Parameters") if text_at(p, "Name") == "ResetType")
    types = _texts(dig(next(listed, None), "AllowableValues"))
    return action.model_copy(update={"reset_types": types})


async def _actions(
    reader: Reader, resources: list[Resource], host_chassis: Sequence[str]
) -> tuple[Action, ...]:
    """List these resources' power actions, with their reset types.

    bmcweb lists the same Chassis.Reset on dozens of parts, so only the host's is read in full.
    """
    actions = [action for resource in resources for action in actions_of(resource)]
    return tuple(
        [
            action
            if action.name == CHASSIS_RESET and action.owner not in host_chassis
            else await with_reset_types(reader, action)
            for action in actions
        ]
    )


def update_service_of(service: Resource) -> UpdateService:
    """Summarise an UpdateService resource: its upload routes, its limits and whether it stages."""
    largest = service.get("MaxImageSizeBytes")
    support = service.get("MultipartHttpPushUri@Redfish.OperationApplyTimeSupport")
    options = _texts(dig(_nvidia(service), "MultipartHttpPushUriOptions", "UpdateOptionSupport"))
    return UpdateService(
        uri=uri_of(service),
        inventory=link_at(service, "FirmwareInventory"),
        enabled=service.get("ServiceEnabled") is not False,
        multipart=text_at(service, "MultipartHttpPushUri"),
        simple_update=text_at(service, "Actions", "#UpdateService.SimpleUpdate", "target"),
        raw_push=text_at(service, "HttpPushUri"),
        largest_image=largest if isinstance(largest, int) else None,
        apply_times=_texts(dig(support, "SupportedValues")),
        stages="StageOnly" in (options or ()),
    )


def _aliases(components: Components) -> dict[str, object]:
    """Find the stable names that merely repeat one member, and so need no request of their own."""
    names = [name for name in components if prefix_of(name)]
    aliases = {
        name: ids[0]
        for name in names
        if len(ids := components[name].ids) == 1
        and components[ids[0]].version == components[name].version
    }
    return {"aliases": aliases, "aliases_are_whole": len(aliases) == len(names)}
