"""Real rollouts, on PostgreSQL and a Temporal of its own, while the site goes wrong around them.

Each seed mixes deaths, outages, edits, operators' commands and restores. An operator then does what
`Next` says until the fleet is upgraded, and the emulator's own record judges the result.

python -m benchmarks.faults [RUNS [FIRST_SEED]]
"""

import asyncio
import random
import shlex
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError

import rollout
from benchmarks.harness import Bench, Targets
from benchmarks.mishaps import MISHAPS, Mishaps
from rollout.db.tables import PhaseResultRow, RolloutPodRow, RolloutRow
from rollout.emulator.faults import Fault
from rollout.emulator.files import write_files
from rollout.emulator.layout import lay_out
from rollout.emulator.site import EmulatedSite
from rollout.files.home import Home
from rollout.model.jobs import Job
from rollout.model.states import Phase

_PROFILE = "extends: clemente\ncompute_trays: 9\ngpus_per_tray: 8\nswitch_trays: 2\n"
# The budget is tight enough for an outage to breach it, and a breach must roll nothing back.
_POLICY = {
    "waves": [1, "100%"],
    "stage_while_running": True,
    "max_wait": "100d",
    "budget": {"p90": "3h"},
    "on_failure": "rollback",
    "limits": {"pods_out": 2, "pods_staging": 2},
    "canary": {"soak": "0s"},
}
_JOBS: list[dict[str, object]] = [
    {"name": "gang", "replicas": [{"name": "r0", "pods": ["pod-02"]}]},
    {
        "name": "wide",
        "min_replicas": 1,
        "replicas": [{"name": "r0", "pods": ["pod-03"]}, {"name": "r1", "pods": ["pod-04"]}],
    },
]
_PODS, _SPEED = 4, 300
# A write for each image, and a cycle for each device.
_WRITES, _CYCLES = _PODS * (9 * 2 + 2), _PODS * 11
_NOTICED_WITHIN, _AT_ONCE = 30.0, 3
# A run is stuck after this many real seconds with no new phase, this many commands, or this many
# phases. Its whole time says little, since that depends on what else the machine is doing.
_LONGEST_LULL, _MOST_COMMANDS, _MOST_PHASES = 400.0, 12, 400


@dataclass
class Outcome:
    story: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    take_overs: dict[signal.Signals, float] = field(default_factory=dict)  # seconds


class Run:
    """A run plays one seed. Seeds in turn meet each mishap in each phase, and two at random."""

    def __init__(self, seed: int, bench: Bench, site: EmulatedSite, workers: int) -> None:
        self.outcome, self._workers = Outcome(), workers
        self._seed, self._bench, self._site = seed, bench, site
        self._dice = random.Random(seed)
        self._phases, self._gives_up_at = 0, time.monotonic() + _LONGEST_LULL

    def play(self) -> None:
        with rollout.connect(self._bench.path) as self._api:
            self._play()

    def _play(self) -> None:
        bench, phases = self._bench, list(Phase)
        self._mishaps = mishaps = Mishaps(
            bench, self._site, self._dice, self.outcome.take_overs, self._workers
        )
        site = self._api
        site.inventory.import_file(bench.files.inventory)
        for manifest in (bench.files.earlier_bundle, bench.files.bundle):
            site.bundles.add(manifest)
        site.inventory.scan()
        mishaps.back_up()
        self._start()
        planned = [(MISHAPS[self._seed % len(MISHAPS)], phases[self._seed % len(phases)])]
        planned += [(name, self._dice.choice(phases)) for name in self._dice.sample(MISHAPS, 2)]
        for name, phase in planned:
            if pod := self._await_phase(phase):
                self.outcome.story.append(f"{name} in {phase}")
                getattr(mishaps, name)(pod)
        while not self._is_at_its_end():
            self._check_time()
            time.sleep(1)
        self._judge()

    def _start(self) -> None:
        spec = rollout.PlanSpec(
            bundle=self._bench.files.bundle_name, policy=rollout.Policy.model_validate(_POLICY)
        )
        site = self._api
        site.rollouts.start(site.plans.create(spec).id)

    def _check_time(self) -> None:
        if time.monotonic() > self._gives_up_at - _LONGEST_LULL / 2:
            with suppress(DBAPIError), self._mishaps.database.read() as session:
                phases = session.scalar(select(func.count()).select_from(PhaseResultRow)) or 0
                if self._phases != phases < _MOST_PHASES:
                    self._phases, self._gives_up_at = phases, time.monotonic() + _LONGEST_LULL
        if time.monotonic() > self._gives_up_at or len(self.outcome.story) > _MOST_COMMANDS:
            stuck = [
                status.model_dump_json() for status in self._statuses() if not status.state.ended
            ]
            raise TimeoutError(f"it is stuck: {stuck}")

    def _await_phase(self, phase: Phase) -> str | None:
        """Return a pod that is in this phase, or None if the fleet is done first."""
        query = select(RolloutPodRow.pod).filter_by(phase=phase)
        running = select(RolloutRow.id).filter_by(state="running")
        while True:
            with suppress(DBAPIError), self._mishaps.database.read() as session:
                if not session.scalar(running):
                    if self._is_at_its_end():
                        return None
                    time.sleep(1)
                elif pod := session.scalar(query):
                    if phase not in (Phase.CHECK, Phase.DRAIN, Phase.RELEASE):
                        time.sleep(self._dice.random() * 0.4)
                    return pod
            self._check_time()
            time.sleep(0.1)

    def _statuses(self) -> list[rollout.Status]:
        site = self._api
        return [site.rollouts.status(each.id, with_phases=False) for each in site.rollouts.list()]

    def _is_at_its_end(self) -> bool:
        """Do what an operator would do next, and return True if there is nothing left to do."""
        statuses = self._statuses()
        if not all(status.at_rest for status in statuses):
            return False
        if paused := [s for s in statuses if not s.state.ended]:
            if paused[-1].pause_cause != "site":  # which resumes by itself
                words = shlex.split(paused[-1].next[0])[1:]
                self.outcome.story.append(f"then {words[0]}")
                self._bench.run(*words, "--yes", codes=(0, 2))
            return False
        self._check_what_is_left(statuses)
        if self._site.off_target() and "then plan" not in self.outcome.story[-1:]:
            self.outcome.story.append("then plan")
            self._start()
            return False
        return True

    def _check_what_is_left(self, statuses: list[rollout.Status]) -> None:
        """Whenever every rollout has ended, `status` must name all that is off, held or stopped."""
        record, pods = self._bench.record(), [p for s in statuses for p in s.pods.items()]
        named = {device for _, pod in pods for device in pod.failed_devices}
        out = tuple(name for name, pod in pods if pod.state == "quarantined")
        off = {device for _, pod in pods for device in pod.powered_off}
        unnamed = [node for node in record["holds"] if not (node in named or node.startswith(out))]
        unnamed += [name for name in record["powered_off"] if name not in off]
        if unnamed := unnamed + record["replicas_down"]:
            self.outcome.problems.append(f"left, and not named by status: {unnamed}")

    def _judge(self) -> None:
        record, story = self._bench.record(), " ".join(self.outcome.story)
        site = self._api
        listed = {device.name: device.firmware for device in site.inventory.list()}
        bundles, ids = site.bundles.list(), [each.id for each in site.rollouts.list()]
        broken = [violation for each in ids for violation in site.rollouts.audit(each).violations]
        actual = {
            name: {part: each.active.version for part, each in device.parts.items()}
            for name, device in self._site.devices.items()
        }
        # A tray that is off doesn't list its GPUs, so a recovery may have to write them again.
        counts, is_exact = record["counts"], "restore" not in story
        found = {
            "violations": record["violations"],
            "stopped for nothing": record["stopped_for_nothing"],
            "banned": [(b.name, b.status_reason) for b in bundles if b.status == "banned"],
            "off target": record["off_target"],
            "holds": record["holds"],
            "writes": is_exact and counts["writes"] != _WRITES and counts["writes"],
            "power cycles": is_exact
            and counts["power_cycles"] != _CYCLES
            and counts["power_cycles"],
            "the inventory differs": [name for name in actual if actual[name] != listed[name]],
            "the audit": broken,
        }
        self.outcome.problems += [f"{what}: {detail}" for what, detail in found.items() if detail]


async def _play(seed: int, workers: int) -> Outcome:
    with Bench() as bench:
        (bench.path / "platforms").mkdir()
        (bench.path / "platforms" / "small.yaml").write_text(_PROFILE)
        home = Home(bench.path)
        site = EmulatedSite(lay_out(_PODS, [home.platforms["small"]]), _SPEED, seed, False)
        for pod in site.pods.values():  # so that each has a late tray
            pod.trays[0].add_fault(Fault.SLOW_RESTART)
        for job in _JOBS:
            site.scheduler.submit(Job.model_validate(job | {"movable": True}))
        async with site.serving():
            write_files(site, home, 2048)
            run = Run(seed, bench, site, workers)
            try:
                await asyncio.to_thread(run.play)
            except (Exception, SystemExit) as error:  # one seed's failure must not hide the others'
                run.outcome.problems.append(repr(error))
            return run.outcome


def play(seed: int, workers: int = 4) -> Outcome:
    return asyncio.run(_play(seed, workers))


def main(runs: int = 200, first: int = 0) -> None:
    targets, slowest = Targets(), dict[signal.Signals, float]()
    with ProcessPoolExecutor(_AT_ONCE) as pool:
        for seed, run in enumerate(pool.map(play, range(first, first + runs)), start=first):
            targets.holds("; ".join([f"seed {seed}", *run.story, *run.problems]), not run.problems)
            for how, seconds in run.take_overs.items():
                print(f"       taken over {seconds:.0f} s after {how.name}")
            slowest |= {how: max(s, slowest.get(how, 0)) for how, s in run.take_overs.items()}
    for how, seconds in slowest.items():
        targets.at_most(f"seconds to take over on {how.name}", round(seconds, 1), _NOTICED_WITHIN)
    targets.exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
