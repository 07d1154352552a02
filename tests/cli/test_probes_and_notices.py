import json

import pytest
from pydantic import ValidationError

from rollout.model.probes import Probe
from rollout.report.notices import notice_text, slack_message
from workflows.activities.probes import fill_in_query, judge

PROBE = Probe(name="p", prometheus="http://127.0.0.1:1", query="up", min=1, max=5)


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        (["1", "5"], "pass"),
        (["3", "5.1"], "fail"),
        (["0"], "fail"),
        (["NaN", "+Inf"], "fail"),
        (["3", "NaN"], "inconclusive"),
        ([], "inconclusive"),
    ],
)
def test_every_series_must_be_within_bounds(values, verdict):
    data = {"resultType": "vector", "result": [{"value": [0, value]} for value in values]}
    assert judge(PROBE, json.dumps({"data": data}).encode())[0] == verdict


@pytest.mark.parametrize(
    "body", [b"<html>", b"[]", b'{"data": {"resultType": "matrix", "result": [{}]}}']
)
def test_an_answer_that_is_not_understood_is_no_pass(body):
    assert judge(PROBE, body)[0] == "inconclusive"


def test_a_pods_name_stays_text_in_a_query():
    names = {"pods": ['a"} or up{', "b.c"], "control_pods": []}
    query = fill_in_query('x{p=~"$pods"} - x{p=~"$control_pods"}', names)
    assert query == r'x{p=~"a\"\\} or up\\{|b\\.c"} - x{p=~"a^"}'


@pytest.mark.parametrize(
    "keys",
    [{}, {"command": ["true"], "max": 1}, {"prometheus": "http://a:b@c", "query": "up", "max": 1}],
)
def test_a_probe_that_could_not_work_is_refused(keys):
    with pytest.raises(ValidationError):
        Probe(name="p", **keys)


def test_a_devices_words_cannot_ping_a_channel():
    text = notice_text("id", "b", "pod_quarantined", {"pod": "p", "reason": "<!channel> & \x1b"})
    assert slack_message(text)["text"].endswith("p: &lt;!channel&gt; &amp; \\x1b")
