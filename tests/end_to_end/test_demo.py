import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def test_the_demo_goes_as_scripted_and_ignores_the_users_own_settings(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "rollout", "demo", "--pods", "4", "--json"],
        capture_output=True,
        text=True,
        env=os.environ | {"ROLLOUT_DATABASE": f"sqlite:///{tmp_path}/theirs.db"},
        check=False,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["site"]["devices_on_target"], result["site"]["violations"]) == (161, [])
    assert result["status"]["state"] == "partial"
    assert list(tmp_path.iterdir()) == []
