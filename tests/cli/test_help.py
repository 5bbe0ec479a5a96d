import shlex

import pytest
import typer

from jaxinfer import cli
from jaxinfer.cli import main


def parse(command, *arguments):
    return typer.main.get_command(cli.app).commands[command].make_context(command, list(arguments)).params


@pytest.mark.parametrize("command", [command.__name__ for command in cli.COMMANDS])
def test_each_help_shows_an_example_that_parses(command, capsys):
    assert main([command, "--help"]) == 0
    program, name, *arguments = shlex.split(capsys.readouterr().out.partition("Example:\n")[2].splitlines()[0])
    assert (program, name) == ("jaxinfer", command) and parse(command, *arguments)


def test_help_groups_the_flags(capsys):
    main(["generate", "--help"])
    sections = dict(part.partition(":\n")[::2] for part in capsys.readouterr().out.split("\n\n"))
    for heading, flag in {"Options": "--file", "Sampling": "--top-k", "Memory": "--context", "Prompt": "--raw"}.items():
        assert [name for name, text in sections.items() if f"{flag} " in text] == [heading]


@pytest.mark.parametrize(("text", "tokens"), [("8192", 8192), ("100k", 100_000), ("32K", 32_768), ("1.001k", 1001)])
def test_context_takes_thousands(text, tokens):
    assert parse("plan", "model", "--context", text)["context"] == tokens


@pytest.mark.parametrize("text", ["k", "1.5", "100kb", "-1k", "nank"])
def test_a_context_that_is_no_number_shows_the_forms(text, capsys):
    assert main(["plan", "model", f"--context={text}"]) == 2
    assert "such as 8192, 100k or 32K" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("generate model hi --temp 0.7", "--temp is called --temperature"),
        ("chat model -ngl 99", "-ngl is called --device-layers"),
        ("plan model -ngl 99", "-ngl is called --device-layers"),
        ("serve model --max-model-len=4096", "--max-model-len is called --context"),
        ("convert model out --temp 1", "No such option"),
    ],
)
def test_other_engines_flags_point_to_ours(line, hint, capsys):
    assert main(line.split()) == 2
    assert hint in capsys.readouterr().err


def test_their_flag_may_still_be_a_value():
    assert list(parse("generate", "model", "hi", "--stop", "--temp")["stop"]) == ["--temp"]
