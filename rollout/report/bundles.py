"""Shows a bundle in the terminal, with the other bundles that it names."""

from rich.console import Group, RenderableType

from rollout.report.inventory import Record, bundle_view
from rollout.report.text import facts

_REFERENCES = {"requires": "Requires", "extends": "Extends", "rollback_to": "Rolls back to"}


def bundle_with_references(bundle: Record) -> RenderableType:
    rows = [(label, bundle[key]) for key, label in _REFERENCES.items() if bundle[key]]
    return Group(bundle_view(bundle), "", facts(rows)) if rows else bundle_view(bundle)
