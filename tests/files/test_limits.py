"""Under a cap of 1 GiB, a file within the limits is read, and one past them is refused."""

import subprocess
import sys

import pytest

from rollout.files.limits import MOST_ROWS
from rollout.files.yaml_file import load
from rollout.model.jobs import Jobs

HEADER = "fabric,pod,rack,name,kind,platform,bmc\n"
CAPPED = (
    "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30));"
    "from rollout.cli.main import main; main(sys.argv[1:])"
)


def capped(home, *arguments):
    command = [sys.executable, "-c", CAPPED, "--home", home, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def servers(rows, prefix=""):
    names = (f"{prefix}n{row}-[00000-49999]" for row in range(rows))
    return HEADER + "".join(f"a,{n},r,{n},compute,hgx-h100,{n}.example\n" for n in names)


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("inventory import", lambda: servers(50), "over 450,000 devices"),
        ("inventory import", lambda: servers(1, "x" * 9000), "stand for over 128 MiB"),
        ("inventory import", lambda: HEADER + "," * 30_000_000, ":2: the line has over"),
        ("inventory import", lambda: HEADER + '"\n",' * 100_000, ":2: the row has over"),
        ("inventory import", lambda: HEADER + "x\n" * 2000, "Stopped at 1,000 problems"),
        ("inventory import", lambda: "\0" * 100_000_000, "not a text file"),
        ("bundle add", lambda: "- a\n" * 5_000_000, "over 8 MiB"),
        ("bundle add", lambda: "- a\n" * 2_000_000, "over 500,000 values"),
        ("bundle add", lambda: "[" * 100 + "\n" * 200_000, "20 levels deep"),
    ],
)
def test_a_file_past_a_limit_is_refused(tmp_path, command, text, message):
    (file := tmp_path / "file").write_text(text())
    result = capped(tmp_path, *command.split(), file)
    file.unlink()
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr[-500:]


def test_a_big_yaml_file_is_read_like_a_small_one(tmp_path):
    jobs = (
        f"- {{name: j{n}, ends_in: , replicas: [{{name: 01, pods: [p{n}]}}]}}" for n in range(5000)
    )
    (file := tmp_path / "jobs.yaml").write_text("\n".join(["jobs:", *jobs]))
    last = load(file, Jobs).jobs[-1]
    assert (last.name, last.ends_in, last.replicas[0].name) == ("j4999", None, "01")


@pytest.mark.slow
def test_the_most_devices_allowed_can_be_imported(tmp_path):
    pods = MOST_ROWS // 27
    rows = (
        f"a,p{pod},r{pod},p{pod}-{kind}[01-{n}],{kind},clemente,p{pod}-{kind}[01-{n}].example\n"
        for pod in range(pods)
        for kind, n in (("compute", 18), ("switch", 9))
    )
    (file := tmp_path / "fleet.csv").write_text(HEADER + "".join(rows))
    result = capped(tmp_path, "inventory", "import", file)
    assert result.stdout.startswith(f"{pods * 27:,} devices added"), result.stderr[-500:]
