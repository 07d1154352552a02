"""Adds the histories of today's workflows. Those already here stay, since users have them too.

cd tests && python -m histories.record NAME
"""

import asyncio
import gzip
import re
import sys
import tempfile
from pathlib import Path

from rollout.files.home import Home
from workflows.client import connect

from fleets import job
from sites import ONE_TRAY, Site


async def save(site, name):
    client = await connect(Home(site.path))
    async for each in client.list_workflows():
        history = await client.get_workflow_handle(each.id, run_id=each.run_id).fetch_history()
        text = re.sub(r'"\d+@[^"]*"', '"worker"', history.to_json())
        file = Path(__file__).with_name(f"{name}.{each.id.replace(':', '')}.json.gz")
        file.write_bytes(gzip.compress(text.encode(), mtime=0))


def main(name):
    """A scheduled trial that moves a job, is probed, fails and is rolled back."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Site(Path(folder), 2, [job("j", "pod-02")], profile=ONE_TRAY) as site,
    ):
        canary = {"pods": ["pod-02"], "probes": [{"name": "no", "command": ["false"]}]}
        site.load_both().serve()
        site.ok(
            "schedule", "create", "s", "--cron", "0 0 1 1 *", "--policy", site.policy(canary=canary)
        )
        assert site("schedule", "trigger", "s", "--wait", "--json").json["state"] == "rolled_back"
        asyncio.run(save(site, name))


if __name__ == "__main__":
    main(sys.argv[1])
