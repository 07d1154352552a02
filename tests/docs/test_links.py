"""The links, paths and code names in the Markdown must all exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

FOLDERS = "rollout|workflows|tests|docs|examples|benchmarks|clusters|migrations|\\.ci"
PATH = rf"(?:{FOLDERS})/[\w./-]*"
# These look like paths, but are Kubernetes's annotations, taints and labels.
KUBERNETES_KEYS = {
    f"rollout/{key}"
    for key in (
        "movable",
        "group",
        "min-replicas",
        "restart",
        "hold",
        "cordon",
        "for",
        "labels",
        "stopped",
        "notice",
        "ended",
    )
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    """Return a page's text without its fenced code blocks."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def links(page):
    """Return the file and the anchor of each relative link."""
    targets = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    parts = (target.partition("#") for target in targets)
    return [(page.parent / file if file else page, anchor) for file, _, anchor in parts]


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_their_anchors_resolve(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_paths_in_backticks_exist(page):
    paths = set(re.findall(rf"`({PATH})`", prose(page))) - KUBERNETES_KEYS
    assert sorted(path for path in paths if not (ROOT / path).exists()) == []


@each_page
def test_a_name_said_to_be_in_a_module_is_defined_there(page):
    missing = [
        f"{name} in {path}"
        for name, path in re.findall(rf"`([\w.]+)`\s+(?:in|from)\s+`({PATH}\.py)`", prose(page))
        for part in name.split(".")
        if not re.search(rf"(?m)\b(def|class) {part}\b|^{part}\b", (ROOT / path).read_text())
    ]
    assert missing == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {index, *(file for file, _ in links(index))}
    assert [page.name for page in PAGES if page.parent == index.parent and page not in listed] == []
