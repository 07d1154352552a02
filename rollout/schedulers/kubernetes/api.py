"""Call the Kubernetes API server in plain JSON. lightkube reads the kubeconfig and logs in."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import httpx2
from lightkube import ConfigError, KubeConfig
from lightkube.config import client_adapter

from rollout.model.errors import InputError
from rollout.schedulers.base import SchedulerError
from rollout.schedulers.kubernetes.kinds import Kind

T = TypeVar("T")
R = TypeVar("R")
Object = dict[str, Any]

MANAGER = "rollout"
# This is kubectl's default page size.
_PAGE = 500
# More calls at once would hold a pod's nodes sooner, but load the API server more.
_AT_ONCE = 16
_MERGE = {"Content-Type": "application/merge-patch+json"}
_METADATA = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}


class RefusedError(SchedulerError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, kubeconfig: Path | None, context: str | None) -> None:
        try:
            configs = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_env()
            config = configs.get(context_name=context)
            if config is None:
                raise ConfigError("it has no current context")
            limits = client_adapter.ConnectionParams(timeout=httpx2.Timeout(60))
            self._client = client_adapter.AsyncClient(config, limits)
        except Exception as error:  # YAML's, ssl's and lightkube's share no narrower base
            raise InputError(
                f"site.yaml: scheduler.kubeconfig: {type(error).__name__}: "
                f"{str(error).partition(chr(10))[0]}. Name a file that kubectl can use."
            ) from None

    async def call(
        self, method: str, path: str, ignore: Collection[int] = (), **options: Any
    ) -> Object:
        """Send a request, and return its body. A status in `ignore` gives an empty object."""
        try:
            response = await self._client.request(method, path, **options)
            if response.status_code in ignore:
                return {}
            if response.is_success:
                return dict(response.json())
        except (httpx2.HTTPError, ConfigError, OSError, ValueError) as error:
            why = str(error) or type(error).__name__
            raise SchedulerError(f"Kubernetes did not answer {method} {path}: {why}") from None
        message = f"Kubernetes answered {method} {path} with {response.status_code}"
        raise RefusedError(f"{message}: {response.text[:300]}", response.status_code)

    async def items(self, path: str, metadata_only: bool = False, /, **query: str) -> list[Object]:
        """List a collection, through all of its pages."""
        found: list[Object] = []
        more: Mapping[str, str] | None = {}
        headers = _METADATA if metadata_only else None
        while more is not None:
            params = {"limit": _PAGE, **query, **more}
            page = await self.call("GET", path, params=params, headers=headers)
            found += page["items"] or ()
            token = page["metadata"].get("continue")
            more = {"continue": token} if token else None
        for item in found:
            if "unschedulable" not in item.get("spec", ()):
                item["metadata"].pop("managedFields", None)  # large, and needed only for cordons
        return found

    async def served(self) -> dict[str, list[str]]:
        """Return the cluster's API groups, each with its versions from the best to the worst."""
        groups = (await self.call("GET", "/apis"))["groups"]
        return {group["name"]: [each["version"] for each in group["versions"]] for group in groups}

    async def list_kind(
        self, kind: Kind, served: dict[str, list[str]], **query: str
    ) -> tuple[str, list[Object]]:
        """Return a kind's base path and its objects. It has neither if it is not installed."""
        for version in served.get(kind.group, ()):
            if kind.versions and version not in kind.versions:
                continue
            base = f"/apis/{kind.group}/{version}"
            try:
                return base, await self.items(f"{base}/{kind.plural}", kind.metadata_only, **query)
            except RefusedError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
        return "", []

    async def patch(
        self, path: str, patch: Object, ignore: Collection[int] = (), dry_run: bool = False
    ) -> Object:
        """Apply a merge patch, and return the object as it was stored."""
        params = {"fieldManager": MANAGER} | ({"dryRun": "All"} if dry_run else {})
        return await self.call("PATCH", path, ignore, json=patch, headers=_MERGE, params=params)


async def each(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Run `work` on several items at once. All are tried before the first failure is raised."""
    slots = asyncio.Semaphore(_AT_ONCE)

    async def one(item: T) -> R:
        async with slots:
            return await work(item)

    results = await asyncio.gather(*map(one, items), return_exceptions=True)
    for failure in (result for result in results if isinstance(result, BaseException)):
        raise failure
    return [result for result in results if not isinstance(result, BaseException)]


def annotations(item: Object) -> dict[str, str]:
    return dict((item.get("metadata") or {}).get("annotations") or {})


def labels(item: Object) -> dict[str, str]:
    return (item.get("metadata") or {}).get("labels") or {}


def condition(item: Object, kind: str) -> Object:
    found = item.get("status", {}).get("conditions") or ()
    return next((each for each in found if each["type"] == kind), {})


def is_ready(item: Object) -> bool:
    return bool(condition(item, "Ready").get("status") == "True")


def instant(text: str | None) -> float:
    """Convert a Kubernetes timestamp to epoch seconds, or to 0 if it is missing."""
    return datetime.fromisoformat(text).timestamp() if text else 0.0


def meets(have: Mapping[str, str], requirements: Iterable[Object] | None) -> bool:
    """Return whether labels meet a selector's expressions. An unknown operator is never met."""
    return all(
        {
            "In": have.get(each["key"]) in (each.get("values") or ()),
            "NotIn": have.get(each["key"]) not in (each.get("values") or ()),
            "Exists": each["key"] in have,
            "DoesNotExist": each["key"] not in have,
        }.get(each["operator"], False)
        for each in requirements or ()
    )
