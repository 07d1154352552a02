"""Single sign-on, against an issuer on loopback."""

import time
from contextlib import ExitStack

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from rollout.processes import free_port

from apis import running_api
from sites import ONE_TRAY, Site, web_server

KEY, STRANGERS = (rsa.generate_private_key(65537, 2048) for _ in range(2))
CURVE = ec.generate_private_key(ec.SECP256R1())
GROUPS = {
    "staff": "viewer",
    "sre": "operator",
    "hall-1-leads": {"role": "approver", "fabrics": ["hall-1"]},
}


async def issuer(request):
    if request.path == "/.well-known/openid-configuration":
        return web.json_response({"jwks_uri": str(request.url.with_path("/keys"))})
    keys = [
        jwt.algorithms.RSAAlgorithm.to_jwk(KEY.public_key(), True) | {"kid": "rsa"},
        jwt.algorithms.ECAlgorithm.to_jwk(CURVE.public_key(), True) | {"kid": "ec"},
    ]
    return web.json_response({"keys": keys})


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        home = tmp_path_factory.mktemp("site") / "home"
        site = stack.enter_context(Site(home, 2, profile=ONE_TRAY, fabrics=2)).load()
        site.issuer = stack.enter_context(web_server(issuer))
        site.configure(api={"oidc": {"issuer": site.issuer, "audience": "r", "groups": GROUPS}})
        site.api = stack.enter_context(running_api(home))
        yield site


def token(site, *groups, key=KEY, kid="rsa", algorithm="RS256", **changes):
    claims = {"iss": site.issuer, "aud": "r", "exp": time.time() + 600, "groups": groups}
    claims |= {"email": "ada@example.com"} | changes
    said = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(said, key, algorithm, {"kid": kid})


def test_groups_give_roles_and_each_role_holds_in_its_own_fabrics(site):
    def post(who, path, **body):
        return site.api(who, "POST", f"/v1/{path}", json=body).status_code

    assert post(token(site, "staff", "unmapped"), "halt") == 403
    assert site.api(token(site, "unmapped"), "GET", "/v1/rollouts").status_code == 403
    both = token(site, "sre", "hall-1-leads", key=CURVE, kid="ec", algorithm="ES256")
    for fabric, lifting in (("hall-1", 200), ("hall-2", 403)):
        assert post(both, "pins", select=[f"fabric={fabric}"]) == 200
        assert post(both, "pins/lift", select=[f"fabric={fabric}"]) == lifting
    assert len(site.api(both, "GET", "/v1/inventory").json()["devices"]) == 2
    logged = site.ok("log", "--by=ada@example.com", "--command=*pin*")["commands"]
    assert [c["command"] for c in logged] == ["pin add", "pin lift", "pin add", "refused pins.lift"]


@pytest.mark.parametrize(
    "wrong",
    [
        {"key": STRANGERS},
        {"kid": "unknown"},
        {"key": None, "algorithm": "none"},
        {"key": "s" * 32, "algorithm": "HS256"},
        {"exp": 1},
        {"exp": None},
        {"nbf": 2**33},
        {"aud": "another"},
        {"aud": None},
        {"iss": "https://issuer.invalid"},
        {"email": None},
        {"email_verified": False},
    ],
    ids=lambda wrong: "-".join(wrong),
)
def test_a_token_that_the_issuer_did_not_make_for_us_now_is_refused(site, wrong):
    bad = token(site, "sre", **wrong)
    reply = site.api(bad, "GET", "/v1/rollouts")
    assert (reply.status_code, bad in reply.text + site.api.log) == (401, False)


def test_settings_apply_at_once_and_our_own_tokens_outlast_the_issuer(site):
    good, before = token(site, "sre"), (site.path / "site.yaml").read_text()
    assert site.api(good, "GET", "/v1/rollouts").status_code == 200
    (site.path / "site.yaml").write_text(before + "typo: 1\n")
    assert site.api(good, "POST", "/v1/halt").status_code == 200

    (site.path / "site.yaml").write_text(before)
    down = f"http://127.0.0.1:{free_port()}"
    site.configure(api={"oidc": {"issuer": down, "audience": "r", "groups": GROUPS}})
    assert site.api(good, "GET", "/v1/rollouts").status_code == 401
    assert site.api(token(site, "sre", iss=down), "GET", "/v1/rollouts").status_code == 503
    assert site.api(site.api.token("bo"), "POST", "/v1/halt/lift").status_code == 200
    (site.path / "site.yaml").write_text(before)
