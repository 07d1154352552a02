"""Sets up the templates, so that every value is shown as text."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from rich.text import Text

from rollout.model.text import count, printable, some


def _as_text(value: object) -> object:
    """Spell out control characters, such as those that reverse a line, which escaping leaves in."""
    if isinstance(value, Markup):
        return value
    if isinstance(value, Text):
        return value.plain
    return "" if value is None else printable(str(value))


@cache
def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {"count": count, "some": some}
    return environment
