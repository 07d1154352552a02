"""A command prints the same, and exits the same, on the server and from a laptop."""

import re
import shlex

import pytest

from sites import rollout

pytestmark = pytest.mark.slow

NEW = "emulated-2026.12"
# Each reads, is refused, or changes nothing the second time.
COMMANDS = f"""
    status; list; status ID; status ID --wait; status ID --pod pod-01; events ID --all; audit ID
    output ID; holds; log --command plan; job list; reliability --until 2020-01-01
    converge --dry-run; inventory list --devices; inventory list --as-of 2999-01-01
    inventory export; inventory drift; inventory versions --component FW_*
    inventory history pod-01-c01; inventory probe pod-01-c01; inventory scan
    inventory import FILES/inventory.csv --dry-run; inventory import FILES/policy.yaml
    inventory import missing.csv; inventory retire pod-01-c01; inventory exclude pod-1-c01
    bundle list; bundle show {NEW}; bundle add FILES/{NEW}/bundle.yaml; bundle add FILES/policy.yaml
    capacity --active-gpus 1000; plan {NEW} --jobs FILES/policy.yaml; plan {NEW} --select colour=red
    start ID --yes; resume ID; resume nothing --budget soon; abort ID; repair nothing
    pod retry pod-01; pod skip nothing; halt --lift; recover; schedule list; schedule delete a/b
    target list; pin list; freeze list; token list; token revoke nobody; interruptions list
"""
# These move with the clock.
_CLOCK = re.compile(r'"(at|minutes_since_check)": [^,]+|(\d+ \w+|\S+) (ago|old)')


@pytest.fixture(scope="module")
def ended(team):
    rollout_id = team.roll_out(waves=[1, "100%"]).json["id"]
    team.ok("approve", rollout_id, "--wait")
    return rollout_id, team.api.token("ada")


@pytest.mark.parametrize("command", re.split(r"\s*[;\n]\s*", COMMANDS.strip()))
def test_the_output_and_the_exit_code_are_the_same(team, ended, command):
    rollout_id, token = ended
    files = str(team.files.inventory.parent)
    words = shlex.split(command.replace("FILES", files).replace(" ID", f" {rollout_id}"))

    def outcome(home, *options):
        result = rollout(home, *words, *options)
        return result.code, _CLOCK.sub("", result.out), _CLOCK.sub("", result.err)

    for options in ([], ["--json"]):
        here = outcome(team.path, *options)
        with team.api.from_a_laptop(token):
            assert outcome(team.path.with_name("laptop"), *options) == here
