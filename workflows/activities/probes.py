"""Running a policy's probes. One that gives no data is inconclusive, and never a pass."""

import asyncio
import json
import math
import os
import re
from http import HTTPStatus

import aiohttp
from temporalio import activity

from rollout.control.execution.gate_inputs import ProbeRound, probes_to_run, record_probes
from rollout.devices.transport.commands import run_command
from rollout.model.probes import Probe, ProbeResult
from rollout.model.states import Answer
from rollout.runtime.connections import Runtime
from workflows.activities.heartbeat import handing_over, heartbeating
from workflows.contracts import RolloutRef

# As monitoring plugins have it: 1 and 2 are bad news, and anything else is no news.
_BY_EXIT_CODE = {0: Answer.PASS, 1: Answer.FAIL, 2: Answer.FAIL}
_LONGEST_QUOTE = 200
# Linux refuses a longer argument or variable.
_LONGEST_VALUE = 128_000

Finding = tuple[Answer, str]


class Prober:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @activity.defn(name="probe")
    async def probe(self, rollout: RolloutRef) -> None:
        database = self._runtime.database
        async with heartbeating():
            asked = await database.run_read(probes_to_run, rollout.id)
            running = asyncio.gather(*(self._run(probe, asked) for probe in asked.probes))
            try:
                while not (await asyncio.wait([running], timeout=1))[0]:
                    if activity.is_worker_shutdown():
                        raise handing_over()
            finally:
                running.cancel()
            await database.run_write(record_probes, rollout.id, asked, list(running.result()))

    async def _run(self, probe: Probe, asked: ProbeRound) -> ProbeResult:
        seconds = asked.clock.real_timeout(probe.deadline)
        if probe.command:
            verdict, reason = await self._command(probe.command, asked, seconds)
        else:
            verdict, reason = await self._query(probe, asked, seconds)
        reason = self._runtime.connections.access.keyring.scrub(reason).replace("\0", "")
        return ProbeResult(name=probe.name, verdict=verdict, reason=reason)

    async def _command(self, argv: list[str], asked: ProbeRound, seconds: float) -> Finding:
        access = self._runtime.connections.access
        lists = {key: ",".join(names) for key, names in asked.names.items()}
        too_long = [key for key, value in lists.items() if len(value.encode()) > _LONGEST_VALUE]
        if needed := [key for key in too_long if any(f"{{{key}}}" in word for word in argv)]:
            return Answer.INCONCLUSIVE, f"{{{needed[0]}}} is too long for an argument"
        values = asked.values | {key: lists[key] for key in lists if key not in too_long}
        ran = await run_command(argv, values, seconds, access.home.path, access.keyring.variables)
        said = access.keyring.scrub(ran.output).strip().rpartition("\n")[2][:_LONGEST_QUOTE]
        verdict = Answer.INCONCLUSIVE if ran.code is None else _BY_EXIT_CODE.get(ran.code)
        reason = f"it {ran.failure or 'exited with 0'}" + (f": {said}" if said else "")
        return verdict or Answer.INCONCLUSIVE, reason

    async def _query(self, probe: Probe, asked: ProbeRound, seconds: float) -> Finding:
        headers = {}
        if probe.token_env:
            if probe.token_env in self._runtime.connections.access.keyring.variables:
                return Answer.INCONCLUSIVE, f"{probe.token_env} is a secret of site.yaml's"
            if not os.environ.get(probe.token_env):
                return Answer.INCONCLUSIVE, f"the worker has no {probe.token_env}"
            headers["Authorization"] = f"Bearer {os.environ[probe.token_env]}"
        try:
            async with self._runtime.http.post(
                f"{probe.prometheus}/api/v1/query",
                data={"query": fill_in_query(probe.query or "", asked.names)},
                headers=headers,
                timeout=aiohttp.ClientTimeout(total=seconds),
                allow_redirects=False,
            ) as response:
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return Answer.INCONCLUSIVE, f"Prometheus did not answer: {str(error) or 'it timed out'}"
        if response.status != HTTPStatus.OK:
            said = body[:_LONGEST_QUOTE].decode(errors="replace")
            return Answer.INCONCLUSIVE, f"Prometheus answered {response.status}: {said}"
        return judge(probe, body)


def fill_in_query(query: str, names: dict[str, list[str]]) -> str:
    """Each list becomes a regular expression, to stand between double quotes."""

    def pattern(match: re.Match[str]) -> str:
        escaped = (re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", name) for name in names[match[1]])
        # An empty pattern would match every series that lacks the label.
        return json.dumps("|".join(escaped) or "a^", ensure_ascii=False)[1:-1]

    return re.sub(rf"\$({'|'.join(names)})\b", pattern, query)


def judge(probe: Probe, body: bytes) -> Finding:
    """Every series must be within the bounds."""
    try:
        data = json.loads(body)["data"]
        series = [{"value": data["result"]}] if data["resultType"] == "scalar" else data["result"]
        samples = [(float(each["value"][1]), each.get("metric")) for each in series]
    except (ValueError, LookupError, TypeError, AttributeError):
        return Answer.INCONCLUSIVE, "its answer is neither a scalar nor an instant vector"
    for value, labels in samples:
        where = f" for {json.dumps(labels)[:_LONGEST_QUOTE]}" if labels else ""
        if probe.max is not None and value > probe.max:
            return Answer.FAIL, f"{value:g}{where} is over the max of {probe.max:g}"
        if probe.min is not None and value < probe.min:
            return Answer.FAIL, f"{value:g}{where} is under the min of {probe.min:g}"
    values = [value for value, _ in samples]
    if not values or any(map(math.isnan, values)):
        return Answer.INCONCLUSIVE, "the query gave NaN" if values else "the query gave no data"
    return Answer.PASS, f"{len(values):,} series, from {min(values):g} to {max(values):g}"
