import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_wheel_alone_runs_the_demo_which_ignores_the_users_own_settings(tmp_path):
    pip, venv, empty = (sys.executable, "-m", "pip"), tmp_path / "venv", tmp_path / "empty"
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    files = (path for path in (ROOT / "rollout").rglob("*.*") if path.suffix != ".pyc")
    assert {str(path.relative_to(ROOT)) for path in files} <= set(zipfile.ZipFile(wheel).namelist())
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", venv / "bin/python", "install", "-c", ROOT / "constraints.txt", wheel)

    empty.mkdir()
    settings = os.environ | {"ROLLOUT_DATABASE": f"sqlite:///{empty}/theirs.db"}
    demo = (venv / "bin/rollout", "demo", "--pods", "4", "--json")
    result = json.loads(run(*demo, cwd=empty, env=settings))
    assert (result["site"]["devices_on_target"], result["site"]["violations"]) == (162, [])
    assert result["status"]["state"] == "complete"
    assert list(empty.iterdir()) == []
