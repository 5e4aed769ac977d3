"""A measured figure is a link to a published pack, titled with the claim that it quotes: [1.2x](… "load-integer")."""

import re
from pathlib import Path

import pytest

from lab.evidence import model

ROOT = Path(__file__).parents[1]
FIGURES = ROOT / "docs" / "figures.md"
PUBLISHED = re.findall(r"\]\(([^/]+)/README.md\)", (ROOT / "evidence" / "README.md").read_text())
QUOTE = re.compile(r'\[([^\]]+)\]\((?:\.\./)?evidence/([^/]+)/([^/]+)/data\.html "([^"]+)"\)')


def claims(pack):
    root = ROOT / "evidence" / pack
    found = {run.name: model.experiment(root, run).claims for run in model.manifest(root).runs}
    return {(run, id): claim for run, each in found.items() for id, claim in each.items()}


@pytest.mark.parametrize("page", [ROOT / "README.md", FIGURES], ids=lambda page: page.name)
def test_every_quoted_figure_and_verdict_is_the_packs(page):
    quotes = [(line, *quote) for line in page.read_text().splitlines() for quote in QUOTE.findall(line)]
    assert len(quotes) >= 5
    for line, text, pack, run, id in quotes:
        assert pack in PUBLISHED
        claim = claims(pack)[run, id]
        assert claim.figure.startswith(text), f"{id} is {claim.figure}"
        assert claim.verdict == "pass" or claim.verdict in line, f"{id} is {claim.verdict}"


def test_no_missed_bar_is_left_off_the_page_of_figures():
    quoted = {(pack, run, id) for _, pack, run, id in QUOTE.findall(FIGURES.read_text())}
    missed = {(pack, *key) for pack in PUBLISHED for key, claim in claims(pack).items() if claim.verdict == "missed"}
    assert missed <= quoted


def test_the_readmes_picture_is_a_published_one():
    (pack,) = re.findall(r"!\[[^\]]*\]\(evidence/([^/]+)/", (ROOT / "README.md").read_text())
    assert pack in PUBLISHED


@pytest.mark.parametrize("page", [ROOT / "README.md", FIGURES], ids=lambda page: page.name)
def test_every_figure_shows_the_commit_of_its_pack(page):
    """In its own paragraph, or in a table in its row or the header."""
    for block in page.read_text().split("\n\n"):
        for line in block.splitlines():
            beside = block.partition("\n")[0] + line if line.startswith("|") else block
            for pack in re.findall(r"evidence/([^/]+)/[^/)]+/(?:data\.html|figures/)", line):
                assert f"commit {model.manifest(ROOT / 'evidence' / pack).code.commit[:7]}" in beside, line
