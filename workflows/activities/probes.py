"""Run a policy's probes. A probe that gives no data is inconclusive, and never passes."""

import asyncio
import json
import math
import os
import re
from http import HTTPStatus

import aiohttp
from temporalio import activity

from rollout.control.execution.gate_inputs import ProbeRound, probes_to_run, record_probes
from rollout.control.state.rollout import RolloutRecord
from rollout.db.locks import SITE
from rollout.devices.transport.commands import run_command
from rollout.model.probes import Probe, ProbeResult
from rollout.model.states import Answer
from rollout.runtime.connections import Runtime
from workflows.activities.heartbeat import heartbeating, worker_stopping_error
from workflows.contracts import RolloutRef

# These follow the convention of monitoring plugins. Any other exit code is inconclusive.
_BY_EXIT_CODE = {0: Answer.PASS, 1: Answer.FAIL, 2: Answer.FAIL}
# Characters of a probe's output to quote: enough for an error, and short enough for `status`.
_LONGEST_QUOTE = 200
# Bytes. Linux refuses an argument or environment variable of over 128 KiB.
_LONGEST_VALUE = 128_000

Finding = tuple[Answer, str]


class Prober:
    """A prober runs a rollout's probes, which are commands or Prometheus queries."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @activity.defn(name="probe")
    async def probe(self, rollout: RolloutRef) -> None:
        """Run all of the rollout's probes at once, and record their results."""
        database = self._runtime.database
        async with heartbeating():
            probe_round = await database.run_read(probes_to_run, rollout.id)
            running = asyncio.gather(
                *(self._run(probe, probe_round) for probe in probe_round.probes)
            )
            try:
                while not (await asyncio.wait([running], timeout=1))[0]:
                    if activity.is_worker_shutdown():
                        raise worker_stopping_error()
                    if await database.run_read(
                        lambda s: RolloutRecord(s, rollout.id).row.state.ended
                    ):
                        return
            finally:
                running.cancel()
            await database.run_locked(
                SITE, record_probes, rollout.id, probe_round, list(running.result())
            )

    async def _run(self, probe: Probe, probe_round: ProbeRound) -> ProbeResult:
        seconds = probe_round.clock.real_timeout(probe.deadline)
        if probe.command:
            verdict, reason = await self._command(probe.command, probe_round, seconds)
        else:
            verdict, reason = await self._query(probe, probe_round, seconds)
        reason = self._runtime.access.keyring.scrub(reason).replace("\0", "")
        return ProbeResult(name=probe.name, verdict=verdict, reason=reason)

    async def _command(self, argv: list[str], probe_round: ProbeRound, seconds: float) -> Finding:
        access = self._runtime.access
        lists = {key: ",".join(names) for key, names in probe_round.names.items()}
        too_long = [key for key, value in lists.items() if len(value.encode()) > _LONGEST_VALUE]
        if needed := [key for key in too_long if any(f"{{{key}}}" in word for word in argv)]:
            return Answer.INCONCLUSIVE, f"{{{needed[0]}}} is too long for an argument"
        values = probe_round.values | {key: lists[key] for key in lists if key not in too_long}
        ran = await run_command(argv, values, seconds, access.home.path, access.keyring.variables)
        excerpt = access.keyring.scrub(ran.output).strip().rpartition("\n")[2][:_LONGEST_QUOTE]
        verdict = Answer.INCONCLUSIVE if ran.code is None else _BY_EXIT_CODE.get(ran.code)
        reason = f"it {ran.failure or 'exited with 0'}" + (f": {excerpt}" if excerpt else "")
        return verdict or Answer.INCONCLUSIVE, reason

    async def _query(self, probe: Probe, probe_round: ProbeRound, seconds: float) -> Finding:
        headers = {}
        if probe.token_env:
            if probe.token_env in self._runtime.access.keyring.variables:
                return Answer.INCONCLUSIVE, f"{probe.token_env} is a secret of site.yaml's"
            if not os.environ.get(probe.token_env):
                return Answer.INCONCLUSIVE, f"the worker has no {probe.token_env}"
            headers["Authorization"] = f"Bearer {os.environ[probe.token_env]}"
        try:
            async with self._runtime.http.post(
                f"{probe.prometheus}/api/v1/query",
                data={"query": fill_in_query(probe.query or "", probe_round.names)},
                headers=headers,
                timeout=aiohttp.ClientTimeout(total=seconds),
                allow_redirects=False,
            ) as response:
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return Answer.INCONCLUSIVE, f"Prometheus did not answer: {str(error) or 'it timed out'}"
        if response.status != HTTPStatus.OK:
            excerpt = body[:_LONGEST_QUOTE].decode(errors="replace")
            return Answer.INCONCLUSIVE, f"Prometheus answered {response.status}: {excerpt}"
        return judge(probe, body)


def fill_in_query(query: str, names: dict[str, list[str]]) -> str:
    """Replace each `$name` in the query with a regular expression that matches that list's names.

    The expression is escaped for use between double quotes.
    """

    def pattern(match: re.Match[str]) -> str:
        escaped = (re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", name) for name in names[match[1]])
        # An empty pattern would match every series that lacks the label.
        return json.dumps("|".join(escaped) or "a^", ensure_ascii=False)[1:-1]

    return re.sub(rf"\$({'|'.join(names)})\b", pattern, query)


def judge(probe: Probe, body: bytes) -> Finding:
    """Judge Prometheus's answer. The probe passes only if every series is within its bounds."""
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
