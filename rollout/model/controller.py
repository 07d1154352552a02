"""Works out which resources and actions to use on one controller.

The platform's profile overrides the vendor's dialect, which overrides what was discovered. Nothing
here reads a device, so `plan`, `probe` and the check phase all reach the same verdict. If a
controller lacks something, UnsupportedError names what it offers instead.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rollout.model.dialect import ANY_TARGET, Cycle, Section, Upload, choose
from rollout.model.discovery import Action, Discovery, UpdateService, last_segment, same_uri
from rollout.model.errors import UnsupportedError
from rollout.model.platform import DeviceProfile, Kind, Platform, TrayProfile
from rollout.model.text import some

SYSTEM_RESET, MANAGER_RESET, CHASSIS_RESET = (
    "ComputerSystem.Reset",
    "Manager.Reset",
    "Chassis.Reset",
)
BOOT_PROGRESS, OS_RUNNING = "BootProgress.LastState", "OSRunning"
BootSign = tuple[str, list[str]]  # a field of the system, and its values once the host is up

# Reset types, the best first. The AC cycles are NVIDIA's, Lenovo's, HPE's, Supermicro's and DMTF's.
_AC_CYCLES = ("AuxPowerCycle", "ACPowerCycle", "AuxCycle", "ACCycle", "FullPowerCycle")
_RESTARTS = ("GracefulRestart", "ForceRestart")
_OFF, _ON = ("GracefulShutdown", "ForceOff"), ("On", "ForceOn")
# The reset types to assume where a device lists none. For other actions, none is assumed.
_USUAL = {
    "NvidiaChassis.AuxPowerReset": ("AuxPowerCycle",),
    SYSTEM_RESET: (*_OFF, "On", "PowerCycle"),
    MANAGER_RESET: ("GracefulRestart",),
    CHASSIS_RESET: ("PowerCycle",),
}
_MOST_OFFERS_SHOWN = 6  # each is a long URI, and they share one message


@dataclass(frozen=True)
class Reset:
    """Describes a request to one of a device's power actions."""

    action: Action
    reset_type: str
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @property
    def body(self) -> dict[str, Any]:
        return {**self.parameters, "ResetType": self.reset_type}


def _allowed(action: Action, wanted: Iterable[str]) -> list[Reset]:
    types = _USUAL.get(action.name, ()) if action.reset_types is None else action.reset_types
    return [Reset(action, each) for each in wanted if each in types]


def _offers(actions: Iterable[Action]) -> str:
    offers = [
        f"{action.uri} ({', '.join(action.reset_types)})" if action.reset_types else action.uri
        for action in actions
    ]
    return f"It offers {some(offers, _MOST_OFFERS_SHOWN)}" if offers else "It offers none"


class Controller:
    """Combines a device's discovery, dialect and profile into the URIs and actions to use."""

    def __init__(self, found: Discovery, platform: Platform, kind: Kind) -> None:
        self.found = found
        self.platform = platform
        self.kind = kind
        self.profile = platform.profile_of(kind) or DeviceProfile(targets={})
        self.dialect = choose(platform.dialects, found.said)
        self.section: Section = getattr(self.dialect, kind)
        # A profile stored before there were dialects names every URI, and was trusted.
        # The rollouts that were begun with it must still finish.
        self._trusts_its_profile = not platform.dialects

    @property
    def tray(self) -> TrayProfile:
        if not isinstance(self.profile, TrayProfile):
            raise UnsupportedError("a power shelf is never powered or reset by us")
        return self.profile

    def named(self, key: str, uri: str | None, instead: Iterable[str | None] = ()) -> str | None:
        """Return a URI that the profile gives under `key`.

        Raise UnsupportedError, offering `instead`, if the device is known to lack it.
        """
        if uri and self.found.has(uri) is False and not self._trusts_its_profile:
            offers = some([each for each in instead if each])
            raise UnsupportedError(
                f"it has no {uri}, which the {self.platform.name} profile names as "
                f"{self.kind}.{key}. " + (f"It offers {offers}" if offers else "Remove that line")
            )
        return uri

    @property
    def identity(self) -> str:
        found = self.found
        if uri := self.named("identity", self.profile.identity, [found.identity]) or found.identity:
            return uri
        raise UnsupportedError("no chassis or system has a SerialNumber, so it can't be identified")

    @property
    def system(self) -> str:
        hosts = self.found.hosts
        if uri := self.named("system", self.tray.system, self.found.systems):
            return uri
        if len(hosts) > 1:
            raise UnsupportedError(
                f"any of {some(hosts)} could be its host. "
                f"Name one as {self.kind}.system in the profile"
            )
        if not hosts:
            raise UnsupportedError("it lists no system, so its power can't be controlled")
        return hosts[0]

    @property
    def manager(self) -> str:
        found = self.found
        if uri := self.named("manager", self.tray.manager, found.managers) or found.manager:
            return uri
        raise UnsupportedError("it lists no manager, so a restart can't be confirmed")

    @property
    def update_service(self) -> UpdateService:
        if self.found.update is None or self.found.update.inventory is None:
            raise UnsupportedError("it has no update service with a firmware inventory")
        return self.found.update

    @property
    def processors(self) -> str | None:
        own = self.found.processors
        if self.kind is not Kind.COMPUTE:
            return self.tray.processors
        return self.named("processors", self.tray.processors, [own]) or own

    @property
    def back_when(self) -> list[str]:
        """Return the resources that answer only once a power cycle is over.

        The BMC's answer is not enough, because the HMC comes up after it.
        """
        named = [uri for uri in self.tray.back_when if self.named("back_when", uri)]
        image = self.found.gpu_manager_image if self.dialect.stable_ids else None
        return named or list(filter(None, [image or self.found.gpu_manager]))

    def upload(self, target: str) -> Upload:
        by_dialect = self.section.targets
        return self.profile.targets[target].over(by_dialect.get(target), by_dialect.get(ANY_TARGET))

    @cached_property
    def power_off(self) -> list[Reset]:
        """Return the resets that power the host off, in the order to try: graceful first."""
        return self._system_resets(_OFF, "off")

    @cached_property
    def power_on(self) -> Reset:
        return self._system_resets(_ON, "on")[0]

    def _system_resets(self, wanted: Iterable[str], way: str) -> list[Reset]:
        own = self._actions_of(self.system)
        if resets := [r for a in own if a.name == SYSTEM_RESET for r in _allowed(a, wanted)]:
            return resets
        raise UnsupportedError(f"{self.system} has no action that powers it {way}. {_offers(own)}")

    def manager_of(self, controller: str) -> str | None:
        if controller == "bmc":
            return self.manager
        named = self.tray.other_managers.get(controller)
        hmc = self.found.gpu_manager if controller == "hmc" else None
        return self.named("other_managers", named, self.found.managers) or hmc

    def restart(self, controller: str) -> Reset:
        """Return the reset that restarts one controller while the host keeps running."""
        manager = self.manager_of(controller)
        if manager is None:
            raise UnsupportedError(
                f"it lists no manager for its {controller}, so only a power cycle can activate "
                f"that image. It offers {some(self.found.managers) or 'none'}"
            )
        own = self._actions_of(manager)
        if resets := [r for a in own if a.name == MANAGER_RESET for r in _allowed(a, _RESTARTS)]:
            return resets[0]
        raise UnsupportedError(f"{manager} has no action that restarts it. {_offers(own)}")

    @cached_property
    def cycle(self) -> Reset:
        """Return the reset that activates armed firmware."""
        for wanted, whose in (
            (self.tray.cycle, f"the {self.platform.name} profile"),
            (self.section.cycle, f"the {self.dialect.name} dialect"),
        ):
            if wanted and (reset := self._cycle_as(wanted)):
                return reset
            if wanted and not wanted.optional:
                what = " with ".join(filter(None, (wanted.uri or wanted.action, wanted.reset_type)))
                raise UnsupportedError(
                    f"it has no {what}, which {whose} names as its power cycle. "
                    f"{_offers(self._power_actions)}"
                )
        if self._cycles:
            return self._cycles[0]
        raise UnsupportedError(
            f"it has no action that is known to activate its firmware. "
            f"{_offers(self._power_actions)}. If one does, name it as {self.kind}.cycle in the "
            "profile"
        )

    @cached_property
    def _power_actions(self) -> list[Action]:
        """Return the actions of the host, its manager and its chassis, plus all OEM ones."""
        found, owners = self.found, (self.system, self.manager, *self.found.host_chassis)
        own = [action for owner in dict.fromkeys(owners) for action in self._actions_of(owner)]
        oem = [a for a in found.actions if a.owner in found.chassis and a.name != CHASSIS_RESET]
        return list(dict.fromkeys(own + oem))

    @cached_property
    def _cycles(self) -> list[Reset]:
        """Return the resets that would activate firmware here, the most reliable first."""
        actions = [a for a in self._power_actions if a.name not in self.section.not_cycles]

        def named(name: str, types: Iterable[str]) -> list[Reset]:
            return [reset for a in actions if a.name == name for reset in _allowed(a, types)]

        ac = [reset for action in actions for reset in _allowed(action, _AC_CYCLES)]
        ac += named(CHASSIS_RESET, ["PowerCycle"])
        if self.kind is Kind.SWITCH:
            return named(SYSTEM_RESET, ["PowerCycle"]) + ac
        return ac if self.tray.needs_ac_cycle else ac + named(MANAGER_RESET, _RESTARTS)

    def _cycle_as(self, wanted: Cycle) -> Reset | None:
        is_trusted = wanted.unlisted or self._trusts_its_profile
        if is_trusted and wanted.uri and wanted.reset_type:
            owner = wanted.uri.partition("/Actions/")[0]
            unlisted = Action(name=last_segment(wanted.uri), owner=owner, uri=wanted.uri)
            return Reset(unlisted, wanted.reset_type, wanted.parameters or {})
        likely = [reset.action for reset in self._cycles]
        for action in [*likely, *self._power_actions, *self.found.actions]:
            if wanted.uri and not same_uri(wanted.uri, action.uri):
                continue
            if wanted.action not in (None, action.name):
                continue
            if not wanted.reset_type:
                resets = _allowed(action, (*_AC_CYCLES, "PowerCycle", *_RESTARTS))
            elif (wanted.uri or wanted.action) and action.allows(wanted.reset_type):
                resets = [Reset(action, wanted.reset_type)]
            else:
                resets = _allowed(action, [wanted.reset_type])
            if resets:
                return Reset(action, resets[0].reset_type, wanted.parameters or {})
        return None

    def _actions_of(self, owner: str) -> list[Action]:
        return [action for action in self.found.actions if same_uri(action.owner, owner)]

    @property
    def boot_signs(self) -> list[BootSign]:
        """Return the possible signs of a finished boot: the dialect's, then the standard one."""
        own = [(self.section.boot_field or BOOT_PROGRESS, self.section.booted)]
        standard = [(BOOT_PROGRESS, [OS_RUNNING])] if self.kind is Kind.COMPUTE else []
        return (own if self.section.booted else []) + standard

    @property
    def boot_sign(self) -> BootSign | None:
        """Return the sign of a finished boot to wait for, or None if there is none to rely on.

        A sign that the host didn't show while it was running might never come.
        """
        if self.tray.booted:
            return BOOT_PROGRESS, self.tray.booted
        signs, shown = self.boot_signs, self.found.boot_shown
        if self.section.booted and signs[0][0] not in shown:  # it was off, so we can't tell
            return signs[0]
        return next(((name, values) for name, values in signs if shown.get(name) in values), None)
