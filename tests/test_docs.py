"""The manual's command lines, recipes and links, against the real parser and the real files."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from headshear.api.flags import CompressFlags, EditFlags
from headshear.api.from_flags import compress_recipe, edit_recipe
from headshear.cli.app import app
from headshear.recipes.schema import parse_recipe
from headshear.system.files.yaml_files import parse_yaml

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "benchmarks/README.md"])
BUILDERS = {"edit": (EditFlags, edit_recipe), "compress": (CompressFlags, compress_recipe)}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def tokens_of(page):
    found = MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))
    return [own for token in found for own in (token, *(token.children or ()))]


def parse_line(line):
    """Through the parser, and for the two commands that build a recipe, through its schema too."""
    words = shlex.split(line, comments=True)
    command, words = typer.main.get_command(app), words[words.index("headshear") + 1 :]
    while hasattr(command, "commands"):
        command = command.commands[name := words.pop(0)]
    given = command.make_context(name, words).params
    if name in BUILDERS:
        kind, build = BUILDERS[name]
        flags = {key: own for key, own in given.items() if key in kind.model_fields and own and key != "settings"}
        parse_recipe({"version": 1} | build(kind(**flags)))


@each_page
def test_every_command_line_parses(page):
    blocks = (token.content for token in tokens_of(page) if token.type == "fence" and token.info == "sh")
    for line in (line for block in blocks for line in block.replace("\\\n", " ").splitlines()):
        if re.match(r"(torchrun .* -m )?headshear ", line):
            parse_line(line)


@pytest.mark.parametrize(
    "line", ["eval out --task x", "edit M --rope-band lowest --rope-gain 1", "compress M --size 9"]
)
def test_a_wrong_line_would_be_noticed(line):
    with pytest.raises(Exception, match=r"No such option|lowest|not a size"):
        parse_line(f"headshear {line}")


@each_page
def test_every_flag_that_is_named_exists(page):
    known = (ROOT / "docs/reference/flags.md").read_text(encoding="utf-8")
    spans = (token.content for token in tokens_of(page) if token.type == "code_inline")
    named = {
        flag
        for span in spans
        if re.match(r"--|headshear |edit |compress ", span)
        for flag in re.findall(r"--[a-z-]+\b", span)
    }
    assert {flag for flag in named if f"`{flag}`" not in known} <= {"--help", "--model"}


@each_page
def test_every_whole_recipe_parses(page):
    for token in tokens_of(page):
        if token.type == "fence" and token.info == "yaml" and token.content.startswith("version:"):
            assert parse_recipe(parse_yaml(token.content, page.name)).stages


@each_page
def test_every_link_leads_somewhere(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in tokens_of(page))
    for target in (target for target in targets if target and not target.startswith("https://")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)$", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings], target


def test_the_reference_is_what_the_code_gives():
    for name, text in runpy.run_path(str(ROOT / "docs/reference/generate.py"))["pages"]().items():
        assert (ROOT / "docs/reference" / name).read_text(encoding="utf-8") == text, "Run `make reference`."
