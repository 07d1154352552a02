"""Serve Prometheus metrics. Most are read from SQL at each scrape."""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from rollout.clock import utc_now
from rollout.db.database import Database
from rollout.model.documents.fleet import DeviceCounts
from rollout.model.errors import InputError
from rollout.model.states import POD_STATES, HoldPurpose, PauseCause, RolloutState
from rollout.model.status import Status
from rollout.queries.metrics import devices_by_fabric, figures
from workflows.timings import DECISION, LOCK_WAIT

# Histogram buckets for a phase, in seconds. They end at the default budget for a whole pod.
_BOUNDS = (30, 60, 120, 300, 600, 900, 1200, 1800, 3600, 7200)
_GAUGES = {
    "state": ("1 for the state that it is in.", ["state"]),
    "pods": ("Its pods.", ["state"]),
    "switches": ("Its Ethernet switches.", ["state"]),
    "drained_switches": ("Its Ethernet switches that we have drained.", []),
    "pod_p90_seconds": ("The P90 of its pods' time out of service.", []),
    "budget_seconds": ("Its budget for that P90.", []),
    "lost_gpu_hours": ("What it has cost training.", []),
    "device_errors": ("Devices that it has given up on.", []),
    "replicas_down": ("Replicas that it has stopped, and that don't run again yet.", []),
    "stalled": ("1 while nothing drives it.", []),
    "site_fault": ("1 while a fault at the site stops it from admitting pods.", []),
    "powered_off_trays": ("Trays of its pods that we have left powered off.", []),
}
_DEVICE_GAUGES = {
    "devices": ("total", "Devices in the inventory."),
    "devices_off_target": ("off_target", "Devices that differ from their pod's targets."),
    "devices_off_baseline": ("off_baseline", "Devices that differ from their pod's baseline."),
    "devices_unknown": ("unknown", "Devices whose versions are not known."),
}
# The device counts are kept for this many times as long as they took to work out, so that scrapes
# of a large fleet leave the worker's time to its rollouts.
_KEPT_FOR = 20


def _samples(status: Status) -> Iterator[tuple[str, list[str], float]]:
    pods = status.pods_by_state()
    yield from (("state", [state.value], float(state is status.state)) for state in RolloutState)
    yield from (("pods", [state], pods[state]) for state in POD_STATES)
    if switches := [switch.state for switch in status.switches.values()]:
        yield from (("switches", [state], switches.count(state)) for state in POD_STATES)
        yield "drained_switches", [], sum(switch.drained for switch in status.switches.values())
    if status.pod_p90_minutes is not None:
        yield "pod_p90_seconds", [], status.pod_p90_minutes * 60
    yield "budget_seconds", [], status.budget_minutes * 60
    yield "lost_gpu_hours", [], status.lost_gpu_hours
    yield "device_errors", [], sum(len(pod.failed_devices) for pod in status.pods.values())
    yield "replicas_down", [], len(status.replicas_down)
    yield "stalled", [], float(status.stalled is not None)
    yield "site_fault", [], float(bool(status.site_fault) or status.pause_cause is PauseCause.SITE)
    yield (
        "powered_off_trays",
        [],
        sum(len(p.powered_off) for p in status.pods.values() if p.is_final),
    )


class _FromSql(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database
        self._devices: dict[str, DeviceCounts] = {}
        self._stale_at = 0.0

    def _device_gauges(self) -> Iterator[Metric]:
        if (began := time.monotonic()) >= self._stale_at:
            with self._database.read() as session:
                self._devices = devices_by_fabric(session)
            self._stale_at = began + (time.monotonic() - began) * _KEPT_FOR
        for name, (field, about) in _DEVICE_GAUGES.items():
            gauge = GaugeMetricFamily(f"rollout_{name}", about, labels=["fabric"])
            for fabric, counts in self._devices.items():
                gauge.add_metric([fabric], getattr(counts, field))
            yield gauge
        about = "The time since the device that has gone unread for longest was read."
        age = GaugeMetricFamily("rollout_scan_age_seconds", about, labels=["fabric"])
        for fabric, counts in self._devices.items():
            if counts.oldest_read:
                age.add_metric([fabric], (utc_now() - counts.oldest_read.at).total_seconds())
        yield age

    def collect(self) -> Iterator[Metric]:
        with self._database.read() as session:
            found = figures(session)
        yield GaugeMetricFamily("rollout_halted", "1 during a halt.", float(found.is_halted))
        holds = GaugeMetricFamily("rollout_held_nodes", "Nodes that we hold.", labels=["purpose"])
        for purpose in HoldPurpose:
            holds.add_metric([purpose], found.holds[purpose])
        rollout_labels = ["rollout", "bundle"]
        gauges = {
            name: GaugeMetricFamily(f"rollout_{name}", about, labels=rollout_labels + labels)
            for name, (about, labels) in _GAUGES.items()
        }
        phases = HistogramMetricFamily(
            "rollout_phase_seconds", "Its pods' phases.", labels=[*rollout_labels, "phase"]
        )
        for status in found.rollouts:
            for name, labels, value in _samples(status):
                gauges[name].add_metric([status.id, status.bundle, *labels], value)
            for phase, times in _phase_times(status).items():
                buckets = [(str(bound), bisect_right(times, bound)) for bound in _BOUNDS]
                phases.add_metric(
                    [status.id, status.bundle, phase], [*buckets, ("+Inf", len(times))], sum(times)
                )
        yield from (holds, phases, *gauges.values(), *self._device_gauges())


def _phase_times(status: Status) -> dict[str, list[float]]:
    times: dict[str, list[float]] = defaultdict(list)
    for pod in status.pods.values():
        for phase in pod.phases:
            times[phase.phase] += [] if phase.minutes is None else [phase.minutes * 60]
    return {phase: sorted(each) for phase, each in times.items()}


@contextmanager
def serving_metrics(database: Database, address: str | None) -> Iterator[None]:
    """Serve metrics while the block runs, on loopback unless the address names a host."""
    if address is None:
        yield
        return
    host, _, port = address.rpartition(":")
    registry = CollectorRegistry()
    for collector in (_FromSql(database), LOCK_WAIT, DECISION):
        registry.register(collector)
    database.on_lock_wait = lambda name, seconds: LOCK_WAIT.labels(name).observe(seconds)
    try:
        server, _ = start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"--metrics {address}: {error}. Give a free PORT or HOST:PORT.") from None
    with server:
        try:
            yield
        finally:
            server.shutdown()
