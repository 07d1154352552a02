"""Defines `use_case`, which makes an async method check roles and lets callers block on it."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from sqlalchemy.exc import DBAPIError, OperationalError

from rollout.model.errors import FailedError, InputError, Invalid
from rollout.service.calling import Async, Blocking, Calling
from rollout.service.context import Context

P = ParamSpec("P")
T = TypeVar("T")


class Resource(Generic[Calling]):
    """Groups related use cases. `name` is its attribute on `Site`, and its role table prefix."""

    name: ClassVar[str]

    def __init__(self, context: Context) -> None:
        self._context = context


class use_case(Generic[P, T]):
    """Decorates a resource's public method.

    The call is refused unless the caller may make it, and its errors get their public types.
    On a site opened with a plain `with`, it blocks and returns its result.
    """

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        self.method = method
        self.__doc__ = method.__doc__

    @overload
    def __get__(self, resource: None, owner: type) -> Self: ...
    @overload
    def __get__(self, resource: Resource[Blocking], owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(
        self, resource: Resource[Async], owner: type
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, resource: Resource[Any] | None, owner: type) -> Any:
        if resource is None:
            return self
        context, method = resource._context, self.method.__get__(resource)
        action = f"{resource.name}.{method.__name__}"

        @wraps(method)
        async def call(*args: Any, **kwargs: Any) -> Any:
            with public_errors():
                return await context.call(action, method, *args, **kwargs)

        if context.runner is None:
            return call
        # Not Runner.run, which would turn Ctrl-C into a cancellation that waits for the commit.
        run = context.runner.get_loop().run_until_complete
        return wraps(method)(lambda *args, **kwargs: run(call(*args, **kwargs)))


@contextmanager
def public_errors() -> Iterator[None]:
    """Turn a plain InputError into Invalid, and a database failure into a readable FailedError."""
    try:
        yield
    except InputError as error:
        if type(error) is InputError:
            raise Invalid(str(error)) from None
        raise
    except DBAPIError as error:
        if not (error.connection_invalidated or isinstance(error, OperationalError)):
            raise
        why = str(error.orig).strip().partition("\n")[0]
        raise FailedError(f"The database failed: {why}. Run the command again.") from None
