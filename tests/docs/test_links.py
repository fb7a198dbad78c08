import re

from tenure.cli.main import COMMANDS
from tests.conftest import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_resolves():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", prose(page))]
    assert links and [found for found in links if not resolves(*found)] == []


def test_every_source_file_that_the_explanations_name_exists():
    pages = [*ROOT.glob("docs/explanation/*.md"), *ROOT.glob("docs/adr/*.md")]
    paths = {path for page in pages for path in re.findall(r"`(\w+/[\w/]+\.py)`", prose(page))}
    missing = [p for p in paths if not ((ROOT / p).exists() or (ROOT / "tenure" / p).exists())]
    assert paths and missing == []


def test_the_command_line_page_names_every_command():
    page = (ROOT / "docs/reference/cli.md").read_text()
    assert [name for job in COMMANDS.values() for name in job if f"`{name}`" not in page] == []
