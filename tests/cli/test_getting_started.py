"""`init`, `schema`, examples and completion."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml
from jsonschema import Draft202012Validator

from rollout.cli.examples import EXAMPLES
from rollout.cli.main import _global_options_first, app
from rollout.emulator.faults import Fault
from rollout.files.home import Home
from rollout.files.schemas import MODELS
from rollout.files.site import Site

from sites import rollout

ROOT = Path(__file__).parents[2]


def validator(tmp_path, kind):
    schema = rollout(tmp_path, "schema", kind).json
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_init_writes_a_file_that_works_and_never_replaces_one(tmp_path):
    assert rollout(tmp_path, "init", "--scheduler", "kubernetes").code == 0
    assert Home(tmp_path).scheduler.kind == "kubernetes"
    again = rollout(tmp_path, "init")
    assert (again.code, Home(tmp_path).scheduler.kind) == (2, "kubernetes")
    assert "exists" in again.err


def test_every_line_that_init_comments_out_can_be_used(tmp_path):
    rollout(tmp_path, "init")
    assert Home(tmp_path).site.scheduler is None
    body = (tmp_path / "site.yaml").read_text().partition("\n\n")[2]
    (tmp_path / "site.yaml").write_text(used := re.sub(r"(?m)^( *)# ", r"\1", body))
    assert set(Site.model_fields) - Home(tmp_path).site.model_fields_set == {"speed"}
    schema = json.loads((tmp_path / "site.schema.json").read_text())
    Draft202012Validator(schema).validate(yaml.safe_load(used))


@pytest.mark.parametrize("kind", MODELS)
def test_a_schema_passes_the_samples_and_fails_a_misspelt_key(tmp_path, kind):
    profiles = list((ROOT / "rollout" / "files" / "profiles").iterdir())
    schema = validator(tmp_path, kind)
    dialects = list((ROOT / "rollout" / "files" / "dialects").iterdir()) * (kind == "dialect")
    for path in profiles if kind == "platform" else [ROOT / "examples" / f"{kind}.yaml", *dialects]:
        document = yaml.safe_load(path.read_text())
        schema.validate(document)
        assert not schema.is_valid(document | {"wavse": 1})


@pytest.mark.parametrize(
    ("text", "is_good"),
    [
        ("budget: {p90: 1h 30m}", True),
        ("budget: {p90: 90}", False),
        ("budget:", True),
        ("canary: {soak: 0}", True),
        ("waves: [1, 2.5%, 100%]", True),
        ("waves: [half]", False),
        ("limits: {pod_out: 1}", False),
        ("windows: [{days: mon, from: 09:00, to: 17:30}]", True),
        ("windows: [{from: noon, to: 17:30}]", False),
    ],
)
def test_the_schema_and_the_reader_agree(tmp_path, text, is_good):
    assert validator(tmp_path, "policy").is_valid(yaml.safe_load(text)) == is_good
    (tmp_path / "policy.yaml").write_text(text)
    read = rollout(tmp_path, "plan", "x", "--policy", tmp_path / "policy.yaml")
    assert ("policy.yaml" not in read.err) == is_good


def commands(command, path=()):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, (*path, name))


def test_every_commands_help_has_an_example_that_parses(tmp_path):
    for path, command in commands(typer.main.get_command(app)):
        name = " ".join(path)
        assert f"\n    rollout {name}" in rollout(tmp_path, *path, "--help").out
        for example in [] if hasattr(command, "commands") else EXAMPLES[name]:
            words = _global_options_first(shlex.split(example.partition(" > ")[0]))
            words = words[2:] if words[0] == "--home" else words
            assert words[: len(path)] == list(path)
            command.make_context(name, words[len(path) :])
    assert re.search(r"=(\w+)", EXAMPLES["emulate"][0])[1] in list(Fault)


def test_bash_completes_commands_options_and_names(make_site, tmp_path):
    site = make_site(2).load()
    plan_id = site.plan()["id"]
    script = """
        eval "$(_ROLLOUT_COMPLETE=source_bash rollout)"
        for line; do
            read -ra COMP_WORDS <<< "$line"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _rollout_completion rollout; echo "${COMPREPLY[*]}"
        done
    """

    def offered(home, *lines):
        environment = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "ROLLOUT_HOME": home}
        done = subprocess.run(
            ["bash", "-c", script, "-", *lines], env=environment, capture_output=True, check=True
        )
        assert not done.stderr
        return done.stdout.decode().splitlines()

    lines = ("inventory exp", "status x --wat", f"start {plan_id[:2]}", "pod retry pod")
    assert offered(site.path, *(f"rollout {line}" for line in lines)) == [
        "export",
        "--watch",
        plan_id,
        "pod-01 pod-02",
    ]
    lines = ("rollout repair pod-02-c01", f"rollout rollback {plan_id} --to emu")
    assert offered(site.path, *lines) == ["pod-02-c01", "emulated-2026.12"]
    assert offered(tmp_path / "none", "rollout status 2") == [""]
    assert not (tmp_path / "none").exists()
