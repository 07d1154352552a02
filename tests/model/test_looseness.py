import pytest

from rollout.model.looseness import looser_keys
from rollout.model.policy import Policy

PROBE = {"name": "loss", "command": ["true"]}
SITE = {
    "limits": {"upload_gbps": 10, "failed_pods": 2},
    "canary": {"rule_out": 3, "probes": [PROBE]},
}


def changed(changes):
    return Policy.model_validate(
        SITE | {k: SITE.get(k, {}) | v if isinstance(v, dict) else v for k, v in changes.items()}
    )


@pytest.mark.parametrize(
    ("changes", "keys"),
    [
        ({}, []),
        ({"waves": [1, 5, 20, 100, "100%"], "budget": {"p90": "1h"}}, []),
        ({"waves": [1, "100%"]}, ["waves"]),
        ({"waves": [1, 21, "10%", "100%"]}, ["waves"]),
        ({"canary": {"pods": ["a", "b"]}}, ["waves"]),
        ({"limits": {"pods_out": 100, "failed_devices": 1}}, []),
        ({"limits": {"pods_out": 101}}, ["limits.pods_out"]),
        ({"limits": {"pods_staging": "11%"}}, ["limits.pods_staging"]),
        ({"limits": {"failed_devices": 2}}, ["limits.failed_devices"]),
        ({"limits": {"failed_pods": "1%"}}, ["limits.failed_pods"]),
        ({"limits": {"upload_gbps": None}}, ["limits.upload_gbps"]),
        ({"budget": {"p90": "3h"}}, ["budget.p90"]),
        ({"canary": {"soak": "59m", "rule_out": 5}}, ["canary.soak", "canary.rule_out"]),
        ({"canary": {"rule_out": None, "probes": []}}, ["canary.rule_out", "canary.probes"]),
        ({"canary": {"probe_every": "1d"}}, ["canary.probe_every"]),
    ],
)
def test_a_policy_is_looser_in_each_key_that_allows_more(changes, keys):
    assert looser_keys(changed(changes), changed({}), pods=1000) == keys


def test_waves_that_come_to_the_same_pods_are_no_looser():
    assert looser_keys(changed({"waves": [1, "100%"]}), changed({}), pods=4) == []
