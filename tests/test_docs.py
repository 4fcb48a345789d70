import json
import re

import pytest

from ketlab.server.app import ServerOptions
from tests.support.client import ROOT
from tests.support.references import render_generated_files

PAGES = [ROOT / "README.md", ROOT / "AGENTS.md", *sorted((ROOT / "docs").glob("*.md"))]
# A call, then the part of its reply that the page shows.
EXAMPLE_PATTERN = re.compile(
    r"`(\w+)`:\n\n```json\n(.*?)```\n\ngives[^\n]*\n\n```json\n(.*?)```", re.S
)


def contains_expected(reply, expected):
    if isinstance(expected, dict):
        return all(
            key in reply and contains_expected(reply[key], value) for key, value in expected.items()
        )
    if isinstance(expected, list):
        return len(reply) == len(expected) and all(map(contains_expected, reply, expected))
    return reply == (pytest.approx(expected, abs=1e-4) if isinstance(expected, float) else expected)


async def test_reference_pages_are_current():
    for path, text in (await render_generated_files()).items():
        assert path.read_text(encoding="utf-8") == text, "run: python -m tests.support.references"


async def test_examples_return_documented_responses(server):
    examples = [
        example
        for page in PAGES
        for example in EXAMPLE_PATTERN.findall(page.read_text(encoding="utf-8"))
    ]
    assert examples
    latest_fields = {}  # "<circuit_id>" stands for the last reply's field of that name
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        for tool, arguments, expected in examples:
            substituted = re.sub(
                r'"<(\w+)>"', lambda name: json.dumps(latest_fields[name[1]]), arguments
            )
            reply = await tools.call_unchecked(
                tool.removesuffix("_tool"), **json.loads(substituted)
            )
            latest_fields.update(reply)
            assert contains_expected(reply, json.loads(expected)), reply


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_anchors_resolve(page):
    links = re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text(encoding="utf-8"))
    broken = [
        (target, anchor)
        for target, anchor in links
        if anchor not in list_anchors(page.parent / (target or page.name))
    ]
    assert broken == []
