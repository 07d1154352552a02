"""Works out each route's request and reply from the signature of its use case."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, create_model, model_validator
from pydantic_core import to_jsonable_python

from rollout.http.routes import NEED_A_REVISION, Route
from rollout.model.documents.base import Document
from rollout.model.documents.events import RolloutEvent, typed_event
from rollout.model.values import IGNORE_UNKNOWN_KEYS, FileModel
from rollout.service.site import Site

SHA256 = "^[0-9a-f]{64}$"
_IN_A_BODY = {"if_revision": "revision", "plan_id": "plan"}
_REQUIRED = inspect.Parameter.empty


class Arguments(FileModel):
    """Is the base of each request's model. As in a file, an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=False, validate_default=False)

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, data: object) -> object:
        try:
            json.dumps(data, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise ValueError("it has half of a UTF-16 pair, like \\ud800. Remove that.") from None
        return data


class Upload(Arguments):
    """Names a file that was sent to `PUT /v1/files/{sha256}`. The API takes no server's path."""

    name: Annotated[str, Field(min_length=1, max_length=4096)]  # for messages, and for its type
    sha256: Annotated[str, Field(pattern=SHA256)]


class Signature:
    """Describes one use case as HTTP carries it."""

    def __init__(self, route: Route) -> None:
        self.route = route
        resource, _, name = route.action.partition(".")
        owner = type(getattr(Site(None), resource))  # type: ignore[arg-type]
        method = getattr(owner, name).method
        self.description = inspect.getdoc(method) or ""
        signature = inspect.signature(method)
        self.returns = signature.return_annotation
        self.parameters = dict(list(signature.parameters.items())[1:])
        self.in_path = re.findall(r"{(\w+)}", route.path)
        # A callback such as `on_plan` becomes the stream's updates named `plan`.
        self.updates = {
            name.removeprefix("on_"): _types_given_to(parameter.annotation)
            for name, parameter in self.parameters.items()
            if name.startswith("on_")
        }
        self.files = [
            name for name, each in self.parameters.items() if _takes_a_path(each.annotation)
        ]

    @property
    def is_paged(self) -> bool:
        return self.route.only_reads and get_origin(self.returns) is list

    @cached_property
    def arguments(self) -> type[Arguments]:
        """Return the model of the request's body, or of its query."""
        fields: dict[str, Any] = dict(self._fields())
        if self.route.action in NEED_A_REVISION:
            # The revision shows that the caller has seen the gate, so there is no more to ask.
            fields |= {"revision": (int, ...), "override_gate": (bool, True)}
        if self.route.action == "halt.place":
            ignored = Field(None, description="Ignored, since a halt applies whatever has changed.")
            fields["revision"] = (int | None, ignored)
        if self.updates:
            about = f"For a stream: any of {', '.join(self.updates)}."
            fields["updates"] = (list[str], Field([], description=about))
        if self.is_paged:
            fields["page_size"] = (int, Field(1000, ge=1, le=10_000))
            fields["cursor"] = (str | None, Field(None, description="The last reply's `next`."))
        return create_model(f"{self._title}Request", __base__=Arguments, **fields)

    def _fields(self) -> Iterator[tuple[str, tuple[Any, Any]]]:
        for name, parameter in self.parameters.items():
            kind, default = parameter.annotation, parameter.default
            if name in self.in_path or name.startswith("on_"):
                continue
            if name == "spec":
                yield from ((key, (f.annotation, f)) for key, f in kind.model_fields.items())
            elif name == "images":  # never None, which would mean the server's own files
                yield name, (dict[str, Upload], {})
            elif name in self.files:
                yield name, (Upload, ...) if default is _REQUIRED else (Upload | None, None)
            elif get_origin(kind) is Sequence:
                yield name, (list[str], ... if default is _REQUIRED else [])
            elif default is _REQUIRED:
                yield _IN_A_BODY.get(name, name), (kind, None if _is_optional(kind) else ...)
            else:
                yield _IN_A_BODY.get(name, name), (kind, default)

    @property
    def _title(self) -> str:
        return "".join(word.title() for word in re.split("[._]", self.route.action))

    @cached_property
    def reply(self) -> Any:
        """Return the type of the reply, for the OpenAPI document."""
        if self.route.key is None:
            return self.returns or dict[str, Any]
        fields: dict[str, Any] = {self.route.key: (self.returns, ...)}
        if self.is_paged:
            fields["next"] = (str, Field(None, description="A cursor, if there are more."))
        return create_model(f"{self._title}Reply", **fields)

    def to_call(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Turn a request's path, body and query into the use case's arguments."""
        found = {
            name: given[key]
            for name in self.parameters
            if (key := name if name in self.in_path else _IN_A_BODY.get(name, name)) in given
        }
        if "spec" in self.parameters:
            model = self.parameters["spec"].annotation
            found["spec"] = model(**{key: given[key] for key in model.model_fields})
        return found

    def to_request(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Turn the use case's arguments into a body or a query, leaving out their defaults."""
        given: dict[str, Any] = {}
        for name, value in arguments.items():
            if name == "spec":
                given |= dict(value)
            elif name.startswith("on_"):
                given["updates"] = given.get("updates", []) + [name[3:]] * bool(value)
            elif name not in self.in_path:
                given[_IN_A_BODY.get(name, name)] = value
        fields = self.arguments.model_fields
        for key in (key for key in given if fields[key].annotation == list[str]):
            given[key] = [given[key]] if isinstance(given[key], str) else list(given[key])
        return {key: value for key, value in given.items() if value != fields[key].default}

    def dump(self, result: Any) -> dict[str, Any]:
        """Return a result as the document that its command prints with --json."""
        if self.returns == list[RolloutEvent]:
            result = [event.model_dump(mode="json", exclude_unset=True) for event in result]
        document = to_jsonable_python(result)
        return {self.route.key: document} if self.route.key else document or {}

    def load(self, document: dict[str, Any]) -> Any:
        """Return the result that a reply stands for."""
        inner: Any = document[self.route.key] if self.route.key else document
        if self.returns == list[RolloutEvent]:
            return [typed_event(event) for event in inner]
        return load(self.returns, inner) if self.returns else None


signature_of = cache(Signature)


def load(kind: Any, document: Any) -> Any:
    """Read a document that may come from a newer server, which has added fields."""
    return _adapter(kind).validate_python(document, extra="ignore", context=IGNORE_UNKNOWN_KEYS)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def view_fields(result: Any) -> dict[str, Any]:
    """Return the fields of a result that its text view needs, and its JSON leaves out."""
    fields = type(result).model_fields if isinstance(result, Document) else {}
    return {
        name: to_jsonable_python(getattr(result, name)) for name in fields if fields[name].exclude
    }


def _types_given_to(callback: Any) -> list[Any]:
    function = next(each for each in get_args(callback) if get_origin(each) is Callable)
    return list(get_args(function)[0])


def _takes_a_path(kind: Any) -> bool:
    return kind is Path or any(map(_takes_a_path, get_args(kind)))


def _is_optional(kind: Any) -> bool:
    return type(None) in get_args(kind)
