"""Schemathesis makes up requests from the OpenAPI document. None may get a 500."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from rollout.http.routes import ROUTES

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("API_EXAMPLES", "6"))  # for each route; raise it to search harder
# A token for some fabrics can't make the server contact a made-up host, or run a made-up command.
KEPT_INSIDE = {"inventory.probe", "inventory.replace", "plans.create", "schedules.create"}
CHECKS = [status_code_conformance, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def target(team):
    rollout_id = team.roll_out(waves=[1, "100%"]).json["id"]
    real = {"rollout_id": rollout_id, "plan_id": rollout_id, "plan": rollout_id, "pod": "pod-01"}
    real |= {"device": "pod-01-c01"} | dict.fromkeys(("name", "bundle"), team.files.bundle_name)
    document = team.api(None, "GET", "/openapi.json").json()
    tokens = team.api.token("fuzz"), team.api.token("inside", fabrics=["hall-1", "hall-2"])
    return schemathesis.openapi.from_dict(document), real, tokens


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.action)
def test_no_request_gets_a_500_or_a_reply_that_the_document_does_not_describe(team, target, route):
    schema, real, tokens = target
    operation = schema[route.path][route.method]
    headers = {"Authorization": f"Bearer {tokens[route.action in KEPT_INSIDE]}"}

    @given(st.sampled_from(GenerationMode).flatmap(operation.as_strategy), st.booleans())
    @settings(
        max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    def check(case, names_real_things):
        for part in (case.path_parameters, case.body) if names_real_things else ():
            if isinstance(part, dict):
                part.update({key: real[key] for key in part.keys() & real.keys()})
        if isinstance(case.query, dict):
            case.query.pop("through_pauses", None)  # it would wait for the approval
        reply = case.call(base_url=team.api.url, headers=headers, timeout=90)
        assert reply.status_code != 500, team.api.log[-3000:]
        case.validate_response(reply, checks=CHECKS)

    check()
