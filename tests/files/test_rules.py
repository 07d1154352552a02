import pytest

from rollout.files.home import Home
from rollout.files.site import SchedulerSettings
from rollout.model.errors import InputError
from rollout.model.rules import first_match

RULES = """
  - match: {qos: preempt*, user: [ana, ben]}
  - match: {qos: preempt*}
    movable: yes
    wait: 90s
  - match: {account: 007}
    end_after: 24h
"""


def settings_with(tmp_path, rules, kind="slurm"):
    (tmp_path / "site.yaml").write_text(f"scheduler:\n  kind: {kind}\n  rules:{rules}")
    return Home(tmp_path).scheduler


def test_the_first_rule_that_matches_applies_also_once_a_rollout_has_stored_it(tmp_path):
    read = settings_with(tmp_path, RULES)
    rules = SchedulerSettings.model_validate(read.model_dump(mode="json")).rules
    assert first_match(rules, {"qos": "preemptible", "user": "ana"}).terms is None
    assert first_match(rules, {"qos": "preemptible", "user": "cy"}).terms.wait == 90
    assert first_match(rules, {"account": "007"}).rule.end_after == 86400
    assert first_match(rules, {"qos": "normal", "account": "7"}) is None


@pytest.mark.parametrize(
    ("kind", "rule", "words"),
    [
        ("slurm", "{match: {}, movable: true}", r":4: .*match: it is empty"),
        ("slurm", "{match: , movable: true}", r":4: .*match"),
        ("slurm", "{match: {qos: , user: ana}, movable: true}", r":4: .*qos: it is empty"),
        ("slurm", "{match: {qos: []}, movable: true}", r":4: .*qos"),
        ("slurm", "{match: {partiton: a}}", r":4: .*partition"),
        ("slurm", "{match: {qos: a}, moveable: true}", r":4: .*movable"),
        ("slurm", "{match: {qos: a}, end_after: 24}", r":4: .*end_after"),
        ("slurm", "{match: {qos: a}, signal: KILL}", r":4: .*signal"),
        ("slurm", "{match: {namespace: a}}", "rule 1 has `namespace`.*only for kubernetes"),
        ("kubernetes", "{match: {kind: Job}, signal: USR1}", "rule 1 has `signal`"),
        ("kubernetes", "{match: {labels: {team: }}}", r":4: .*team"),
        ("none", "{match: {qos: a}}", "takes no rules"),
    ],
)
def test_a_mistake_in_a_rule_is_refused_with_its_place(tmp_path, kind, rule, words):
    with pytest.raises(InputError, match=words):
        settings_with(tmp_path, f"\n  - {rule}", kind)
