"""The manual's links resolve, and it names every column."""

import re

import pytest

from ray_eval.analysis.compare import Compared
from ray_eval.analysis.tables import VIEWS, Tables
from ray_eval.store.opening import open_store
from ray_eval.store.schemas import SCHEMAS
from tests.conftest import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def sections(page):
    """The text under each heading, by the anchor that GitHub gives the heading."""
    _, *parts = re.split(r"^#+ (.*)\n", prose(page), flags=re.M)
    anchors = (re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in parts[::2])
    return dict(zip(anchors, parts[1::2], strict=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in sections(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def named_in(text, groups):
    """The names in backticks, and those of each group of which the text says that it has all."""
    names = set(re.findall(r"`(\w+)`", text))
    for anchor in re.findall(r"[Aa]ll\s+the\s+\[[^]]*\]\(#([\w-]+)\)", text):
        names |= named_in(groups[anchor], groups)
    return names


def documented(name):
    """The columns in a table's own row, or else under its own heading."""
    groups = sections(REPOSITORY / "docs/tables.md")
    lists = (text for text in groups.values() if re.search(r"^\| (table|view) \|", text, re.M))
    row = re.search(rf"^\| `{name}` \|.*?([^|]*)\|$", "".join(lists), re.M)
    return named_in(row[1] if row else groups[name], groups)


@pytest.mark.parametrize("name", [*SCHEMAS, *VIEWS])
def test_each_column_is_named_with_its_table(name, tmp_path):
    columns = getattr(Tables(open_store(str(tmp_path), writes=True)), name).collect_schema().names()
    assert columns
    assert not set(columns) - documented(name)


def test_each_column_that_compare_returns_is_named():
    assert not set(Compared.columns()) - documented("what-compare-returns")
