"""The docs' examples run as written."""

import re
from pathlib import Path

import typer

from refseg.cli import app
from refseg.models.model import ModelConfig

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"


def read_example(page, language):
    return re.search(
        f"```{language}\n(.*?)```", (DOCS_DIRECTORY / page).read_text("utf-8"), re.DOTALL
    )[1]


def test_api_example_runs():
    namespace = {}
    exec(read_example("api.md", "python"), namespace)
    assert (
        namespace["mask"].shape == (360, 640)
        and namespace["spoon"].found
        and namespace["cup"].found
    )


def test_model_example_parses(tmp_path):
    (tmp_path / "model.json").write_text(read_example("plugins.md", "json"))
    assert ModelConfig.read(tmp_path).proposer.options == {"least_confidence": 0.5}


def test_documented_commands_and_options_exist():
    commands = typer.main.get_command(app).commands
    text = "".join(
        page.read_text("utf-8")
        for page in (*DOCS_DIRECTORY.glob("*.md"), DOCS_DIRECTORY.parent / "README.md")
    )
    lines = re.findall(rf"refseg ({'|'.join(commands)})\b([^`#\n]*)", text)
    assert {name for name, _ in lines} == set(commands)
    for name, arguments in lines:
        known_options = {
            flag
            for parameter in commands[name].params
            for flag in (*parameter.opts, *parameter.secondary_opts)
        }
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", arguments)) <= known_options, arguments


def test_relative_links_resolve():
    for page in (*DOCS_DIRECTORY.glob("*.md"), DOCS_DIRECTORY.parent / "README.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = (
                re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            )
            anchors = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
            assert not anchor or anchor in anchors, (page.name, anchor)
