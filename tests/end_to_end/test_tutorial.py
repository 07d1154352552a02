"""The tutorial's commands as they stand, with an emulated site in place of the reader's."""

import glob
import re
import shlex
import shutil
from pathlib import Path

import pytest

from forking import forked
from sites import rollout

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", TUTORIAL)


@pytest.mark.slow
def test_the_tutorial(make_site, tmp_path, monkeypatch):
    site = make_site(3, platform="clemente", speed=400)
    monkeypatch.chdir(tmp_path)
    shutil.copy(site.files.inventory, "inventory.csv")
    shutil.copytree(site.files.earlier_bundle.parent, "old")
    shutil.copytree(site.files.bundle.parent, "new")
    site.edit(Path("new/bundle.yaml"), lambda manifest: manifest.update(name="gb300-2026.12"))
    Path("policy.yaml").write_text(blocks("yaml")[0])
    monkeypatch.setenv("BMC_PASSWORD", site.emulated.password)
    monkeypatch.setenv("ROLLOUT_SPEED", "400")
    monkeypatch.setenv("ROLLOUT_SCHEDULER__KIND", "http")
    monkeypatch.setenv("ROLLOUT_SCHEDULER__URL", site.emulated.url)

    export, *commands = "".join(blocks("sh")).splitlines()
    assert export == "export ROLLOUT_HOME=$PWD/site"
    home, latest = tmp_path / "site", "ID"
    for line in commands:
        line = line.replace("a01-c01-bmc.example", site.emulated.bmc_addresses["pod-01-c01"])
        line = line.replace("a01-s01-bmc.example", site.emulated.bmc_addresses["pod-01-s01"])
        program, *words = shlex.split(line.replace(" ID", f" {latest}"), comments=True)
        words = [each for word in words for each in (sorted(glob.glob(word)) or [word])]
        assert program == "rollout"
        if words == ["serve"]:
            serve = ["--home", str(home), "serve", "--port=0", "--ui-port=0"]
            assert site.enter_context(forked(serve, tmp_path / "log"))[1].startswith(b"ready")
            continue
        if words[0] == "emulate":
            with forked(words, tmp_path / "log") as (_, said):
                assert said.startswith(b"ready")
                rollout("rehearsal", "inventory", "import", "rehearsal/emulated/inventory.csv")
                scanned = rollout("rehearsal", "inventory", "scan", "--json").json
                assert (scanned["scanned"], scanned["problems"]) == (4 * 27, {})
            continue
        result = rollout(home, *words, typed="y\n")
        assert result.code == (3 if "# exits 3" in line else 0), (line, result)
        if words[0] == "plan":
            assert re.search(r"Rollback +possible", result.out)
            latest = result.out.split()[-1]

    assert (site.record["off_target"], site.record["violations"]) == ([], [])
    assert "complete" in Path("report.html").read_text().partition("<h1>")[2][:100]


def test_its_sample_inventory_is_one_whole_pod(tmp_path):
    (tmp_path / "inventory.csv").write_text(blocks("csv")[0])
    done = rollout(tmp_path, "inventory", "import", tmp_path / "inventory.csv", "--json")
    assert done.json["added"] == 27
