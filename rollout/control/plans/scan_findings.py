"""Use the last scan to predict which pods a plan's checks would block, and what to warn about."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rollout.control.plans.planned_changes import stones_for
from rollout.inventory.missing_images import Lacking, Needs
from rollout.model import readiness
from rollout.model.bundle import Activation, Image
from rollout.model.controller import Controller
from rollout.model.device import Device
from rollout.model.errors import UnsupportedError, suggest
from rollout.model.platform import Kind, Platform
from rollout.model.release import Release
from rollout.model.text import count, some
from rollout.model.upgrade_path import UpgradePath
from rollout.planning.forecast.work import Variant

# More warnings of one kind than this would bury the rest of the plan.
_MOST_REASONS_SHOWN = 5


@dataclass
class _Verdict:
    """A verdict holds the findings for one group of identical devices."""

    problem: str | None = None
    absent: list[str] = field(default_factory=list)  # each as a sentence
    unstaged: Lacking = field(default_factory=set)
    unchecked: list[str] = field(default_factory=list)


class ScanFindings:
    """This collects a plan's findings. Like `Needs`, it judges identical devices once."""

    def __init__(
        self, needs: Needs, sizes: Mapping[str, int], has_image_url: bool, may_downgrade: bool
    ) -> None:
        self._needs, self._sizes, self._has_image_url = needs, sizes, has_image_url
        self._may_downgrade = may_downgrade
        self._verdicts: dict[tuple[UpgradePath, bool], _Verdict] = {}
        self._left_behind: dict[str, list[str]] = defaultdict(list)
        self._absent: Counter[str] = Counter()
        self._undiscovered = 0
        self.blocked: dict[str, str] = {}
        self.unchecked: dict[str, None] = {}
        self.variants: dict[str, Counter[Variant]] = defaultdict(Counter)  # pods, by platform

    def add_pod(
        self, name: str, release: Release, platform: Platform, devices: Sequence[Device]
    ) -> None:
        """Judge a pod's devices, and record either why the pod is blocked or what to warn about."""
        lacking = self._needs.of_pod(release, platform, devices)
        restarts = not release.keeps_power and any(kind is Kind.SWITCH for kind, _ in lacking)
        in_use = [device for device in devices if device.excluded is None]
        paths = self._needs.paths(release, platform, in_use)
        verdicts = [(d, self._judge(path, restarts)) for path, alike in paths for d in alike]
        self._undiscovered += sum(device.discovery is None for device in in_use)
        failing = {device.name: v.problem for device, v in verdicts if v.problem}
        if reason := _why_blocked(platform, in_use, failing):
            self.blocked[name] = (
                f"{reason}. That is by the last scan, so scan again once it is fixed"
            )
            return
        for device, verdict in verdicts:
            if verdict.problem:
                self._left_behind[verdict.problem].append(device.name)
            self._absent.update(verdict.absent)
            self.unchecked |= dict.fromkeys(verdict.unchecked)
        passing = [path for path, alike in paths if alike[0].name not in failing]
        variant = Variant(
            unstaged=frozenset().union(*(v.unstaged for _, v in verdicts)),
            stones=stones_for(self._needs.known.stones(release), passing),
            goes_down=any(path.goes_down for path in passing),
        )
        self.variants[platform.name][variant] += 1

    @property
    def expects_what_is_absent(self) -> bool:
        """Return whether a manifest expects a component that the scan didn't find."""
        return bool(self._absent)

    def warnings(self) -> Iterator[str]:
        for problem, devices in list(self._left_behind.items())[:_MOST_REASONS_SHOWN]:
            yield f"By the last scan, {some(devices)} will be left behind: {problem}."
        for absent, devices_without in self._absent.most_common(_MOST_REASONS_SHOWN):
            yield absent.replace("DEVICES", count(devices_without, "device"), 1)
        if self._undiscovered:
            yield (
                f"No scan has discovered what {count(self._undiscovered, 'device')} can do, so "
                "this plan can't say what they lack. Run `rollout inventory scan`."
            )

    def _judge(self, path: UpgradePath, with_switches: bool) -> _Verdict:
        key = (path, with_switches)
        if key not in self._verdicts:
            verdict = self._verdicts[key] = _Verdict()
            try:
                self._fill_in(verdict, path, with_switches)
            except UnsupportedError as error:
                verdict.problem = str(error)
        return self._verdicts[key]

    def _fill_in(self, verdict: _Verdict, path: UpgradePath, with_switches: bool) -> None:
        """Fill in the verdict. Raise UnsupportedError if the device would fail its check."""
        if problem := path.obstacle or (None if self._may_downgrade else path.downgrade):
            raise UnsupportedError(problem)
        found, kind, versions = path.start.discovery, path.start.kind, path.start.versions
        if found is None:
            return
        controller = Controller(found, path.start.platform, kind)
        # Hardware that no image fits is refused by its check, and is sent nothing.
        needed = path.needed if path.hardware == path.start.hardware else []
        cycles = kind is not Kind.POWER and (
            any(image.activation is Activation.POWER_CYCLE for image in needed)
            or (with_switches and kind is Kind.COMPUTE)
        )
        if not (needed or cycles):
            return
        _ = controller.identity
        readiness.resets_for(controller, needed, cycles)
        if cycles and found.leaks.alarms:
            raise UnsupportedError(readiness.leak_warning(found.leaks.alarms))
        for image in needed:
            size = self._sizes.get(image.sha256, 0)
            route = readiness.find_route(controller, image, versions, size, self._has_image_url)
            if not readiness.can_stage(controller, image, route, versions):
                verdict.unstaged.add((kind, image.key))
            if route.via.is_redfish and found.was_on:
                verdict.absent += _describe_absent(path, image)
        verdict.unchecked = readiness.unchecked_on(controller)


def _describe_absent(path: UpgradePath, image: Image) -> list[str]:
    bundle, versions = path.known.bundle_of(image, path.release), path.start.versions
    return [
        f"The last scan found DEVICES without {name}, which the manifest of "
        f"{bundle} expects of {image.file}. It may be new with this firmware, so "
        f"the first pod tries it. If it stays absent, the rollout pauses. {suggest(name, versions)}"
        for name in readiness.absent([image], versions)
    ]


def _why_blocked(
    platform: Platform, devices: Sequence[Device], failing: Mapping[str, str]
) -> str | None:
    for device in devices:
        if device.kind is Kind.SWITCH and device.name in failing:
            return f"switch {device.name}: {failing[device.name]}"
    trays = [device.name for device in devices if device.kind is Kind.COMPUTE]
    bad = [name for name in trays if name in failing]
    if bad and len(trays) - len(bad) < platform.least_good_trays:
        return f"{count(len(bad), 'tray')} can't be upgraded. {bad[0]}: {failing[bad[0]]}"
    return None
