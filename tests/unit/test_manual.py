"""The manual's links lead to files and headings that exist, and its states are the code's."""

import re
from collections import Counter

import pytest
from helpers import TESTS

from launcher.state.states import TRANSITIONS

ROOT = TESTS.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    """Yields the anchors that GitHub gives the page's headings."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", prose_of(page), re.M):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_diagram_of_states_has_the_transitions_of_the_code():
    page = (ROOT / "docs/lifetime.md").read_text()
    (diagram,) = re.findall(r"^```mermaid\n(.*?)^```", page, re.M | re.S)
    drawn = set(re.findall(r"(\w+) --> (\w+)", diagram))
    assert drawn == {(state, to) for state, targets in TRANSITIONS.items() for to in targets}
