"""Adds the histories of today's workflows. Those already here stay, since users have them too.

cd tests && python -m histories.record NAME [SCENARIO ...]
"""

import asyncio
import base64
import getpass
import gzip
import json
import re
import socket
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from temporalio.exceptions import ApplicationError

from rollout import Principal, Role
from rollout.files.home import Home
from workflows.client import connect, wake
from workflows.contracts import RolloutRef

from fleets import job
from sites import ONE_TRAY, PATIENT, SMALL_PLATFORM, Site, states, until

# A path, or a client's identity, which is its process id and its host's name.
LOCAL = r"(?<![\w/])/[\w.-]+/|\d+@"


def canary(folder):
    """A scheduled canary run that moves a job, is probed, fails and is rolled back."""
    with Site(folder, 2, [job("j", "pod-02")], profile=ONE_TRAY) as site:
        gate = {"pods": ["pod-02"], "probes": [{"name": "no", "command": ["false"]}]}
        site.load_both().serve()
        site.ok(
            "schedule", "create", "s", "--cron", "0 0 1 1 *", "--policy", site.policy(canary=gate)
        )
        assert site("schedule", "trigger", "s", "--wait", "--json").json["state"] == "rolled_back"
        return histories_of(site)


def converge(folder):
    """A scheduled converge run that starts a rollout."""
    with Site(folder, 1, profile=ONE_TRAY) as site:
        site.load_both().serve().ok("target", "set", site.files.bundle_name)
        when = ("--cron", "0 0 1 1 *")
        site.ok("schedule", "create", "s", *when, "--converge", "--policy", site.policy())
        assert site("schedule", "trigger", "s", "--wait").code == 0
        return histories_of(site)


def continued(folder):
    """A rollout that is woken until it continues as new, while its pod is out."""

    async def wake_until_it_continues(rollout):
        client = await connect(Home(folder))
        handle = client.get_workflow_handle(rollout.workflow_id)
        first = (await handle.describe()).run_id
        while (await handle.describe()).run_id == first:
            await wake(client, rollout)

    with Site(folder, 1, profile=ONE_TRAY + PATIENT) as site:
        with site.load().serve().restarts_held() as restarts:
            rollout = RolloutRef(site.start(), site.files.bundle_name)
            until(lambda: site.do(lambda: restarts))
            asyncio.run(wake_until_it_continues(rollout))
        assert site.wait(rollout.id).code == 0
        return histories_of(site)


def failed_phase(folder):
    """A pod whose activate phase fails for good, so that it is released into quarantine."""
    with Site(folder, 1, profile=ONE_TRAY + PATIENT) as site:
        with site.load().serve().restarts_held() as restarts:
            rollout = site.start()
            until(lambda: site.do(lambda: restarts))
            until(lambda: fail(site, f"rollout-{rollout}-upgrade-pod-01", "activate"))
        assert states(site.wait(rollout)) == {"pod-01": "quarantined"}
        assert site("abort", rollout, "--yes", "--wait").code == 1
        return histories_of(site)


def failed_probe(folder):
    """A gate whose probe activity fails for good, and is asked for again."""
    hangs_once = "[ -e begun ] || { touch begun; while [ -e begun ]; do sleep 0.1; done; }"
    gate = {"probes": [{"name": "slow", "command": ["sh", "-c", hangs_once], "deadline": "3d"}]}
    with Site(folder, 1, profile=ONE_TRAY) as site:
        rollout = site.load().serve().start(canary=gate)
        until((folder / "begun").exists)
        until(lambda: fail(site, f"rollout-{rollout}-probes", "probe"))
        assert site.wait(rollout).code == 0
        return histories_of(site)


def late_trays(folder):
    """A pod that returns without its slowest tray, which follows later."""
    with Site(folder, 1, profile=SMALL_PLATFORM + PATIENT) as site:
        with site.load().serve().restarts_held("pod-01-c03"):
            rollout = site.start()
            until(lambda: site.events(rollout, "pod_back"))
        assert site.wait(rollout).code == 0
        return histories_of(site)


def ethernet(folder):
    """A pod with its leaf, and then one spine."""
    with Site(folder, 1, profile=ONE_TRAY, planes=2) as site:
        others = ("--select", "device!=*-spine-2-*", "--select", "device!=*-spine-1-2")
        assert site.load().serve().roll_out(*others).code == 0
        return histories_of(site)


SCENARIOS = {
    each.__name__: each
    for each in (canary, converge, continued, failed_phase, failed_probe, late_trays, ethernet)
}


def fail(site, workflow_id, activity):
    """As `temporal activity fail` does, since a phase's own retries last half an hour."""

    async def tell():
        client = await connect(Home(site.path))
        running = await client.get_workflow_handle(workflow_id).describe()
        for each in running.raw_description.pending_activities:
            if each.activity_type.name == activity and each.HasField("last_started_time"):
                handle = client.get_async_activity_handle(
                    workflow_id=workflow_id, run_id=running.run_id, activity_id=each.activity_id
                )
                await handle.fail(ApplicationError("failed on purpose", non_retryable=True))
                return True
        return False

    return asyncio.run(tell())


def histories_of(site):
    """Each run's workflow id and history, oldest first, once they have all closed."""

    async def fetch():
        client = await connect(Home(site.path))
        runs = sorted([run async for run in client.list_workflows()], key=lambda r: r.start_time)
        if not all(run.close_time for run in runs):
            return None
        handles = (client.get_workflow_handle(run.id, run_id=run.run_id) for run in runs)
        return [(handle.id, (await handle.fetch_history()).to_json()) for handle in handles]

    return until(lambda: asyncio.run(fetch()))


def texts_in(value, key=""):
    """Every string in a history's JSON, with its payloads decoded."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from texts_in(member, name)
    elif isinstance(value, list):
        for member in value:
            yield from texts_in(member, key)
    elif key == "data":
        yield base64.b64decode(value).decode(errors="replace")
    elif isinstance(value, str) and key not in ("encoding", "type", "messageType"):
        yield value


def without_this_machine(text, names):
    text = re.sub(r'"\d+@[^"]*"', '"worker"', text)
    text = re.sub(r'"stackTrace": "(?:[^"\\]|\\.)*"', '"stackTrace": ""', text)
    private = "|".join([LOCAL, *(rf"\b{re.escape(name)}\b" for name in names)])
    if found := [each for each in texts_in(json.loads(text)) if re.search(private, each)]:
        sys.exit(f"A history names this machine: {found[0]}")
    return text


def main(name, *scenarios):
    names = [getpass.getuser(), socket.gethostname()]
    # A rollout's reason says who aborted it.
    mock.patch.object(Principal, "local", return_value=Principal("operator", Role.ADMIN)).start()
    for scenario in scenarios or SCENARIOS:
        with tempfile.TemporaryDirectory() as folder:
            histories = SCENARIOS[scenario](Path(folder))
        texts = [(run, without_this_machine(text, names)) for run, text in histories]
        runs = Counter()
        for workflow_id, text in texts:
            runs[workflow_id] += 1
            file = f"{name}-{scenario}.{workflow_id.replace(':', '')}.{runs[workflow_id]}.json.gz"
            Path(__file__).with_name(file).write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
