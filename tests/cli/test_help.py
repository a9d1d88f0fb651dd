import importlib
import inspect
import re
import shlex

import pytest

from repmaf.backends.registry import BACKENDS, RUNTIMES
from repmaf.cli import running
from repmaf.cli.commands import SUMMARIES
from repmaf.cli.parameters import parse_values
from support import run_python

LEAF_COMMANDS = [
    *(name for name in SUMMARIES if name != "export"),
    *(f"export {format}" for format in BACKENDS),
]
# Each option that only some formats take, with the other options that it requires.
FORMAT_OPTIONS = {
    "--tune": [],
    "--runtime": ["ort", "--tune"],
    "--lowering": ["winograd2", "--precision=fp32"],
    "--chunk": ["2", "--precision=fp32"],
    "--form": ["plain", "--precision=int8", "--data=."],
    "--max-batch": ["8"],
    "--batch": ["2", "--input=tensor"],
    "--data": [".", "--precision=int8"],
    "--minutes": ["1", "--precision=int8", "--data=."],
    "--target": ["arm64", "--precision=int8", "--data=."],
    "--full-integer": ["--data=."],
    "--max-drop": ["1", "--precision=int8", "--data=."],
}


# Typer itself imports pydantic as soon as it parses a subcommand.
@pytest.mark.parametrize(("command", "allowed"), [("", set()), ("export onnx", {"pydantic"})])
def test_help_imports_no_heavy_library(command, allowed):
    result = run_python("-X", "importtime", "-m", "repmaf", *command.split(), "--help")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported & {"numpy", "onnx", "pydantic", "rich", "torch"} <= allowed


@pytest.mark.parametrize("command", ["", "export", *LEAF_COMMANDS])
def test_help_example_binds_to_api_function(cli, monkeypatch, command):
    example = cli(*command.split(), "--help").out.partition("Example:\n")[2].strip()
    assert example.startswith(f"repmaf {command}")
    calls = []
    monkeypatch.setattr(running, "run_command", lambda *arguments: calls.append(arguments))
    assert cli(*shlex.split(example)[1:]).code == 0
    ((declaration, values),) = calls
    name = declaration.function_name or declaration.name
    function = getattr(importlib.import_module(f"repmaf.api.{name}"), name)
    arguments = parse_values(declaration, values)
    inspect.signature(function).bind(**arguments)
    declaration.options_class(**arguments)


def test_root_help_lists_untruncated_summaries(cli):
    commands = cli("--help").out.partition("Commands:\n")[2].partition("\n\n")[0].splitlines()
    assert [line.split()[0] for line in commands] == list(SUMMARIES)
    assert not any(line.endswith("...") for line in commands)


@pytest.mark.parametrize("format", BACKENDS)
def test_export_help_lists_only_accepted_options(cli, format):
    help_text = cli("export", format, "--help").out
    listed = set(re.findall(r"^  (--[\w-]+)", help_text, re.MULTILINE))
    accepted = set()
    for option, arguments in FORMAT_OPTIONS.items():
        tune = ["--tune"] if (format, option) == ("onnx", "--batch") else []
        # The options are validated before the missing checkpoint is reported.
        if "--model" in cli("export", format, option, *arguments, *tune).err:
            accepted.add(option)
    assert listed & FORMAT_OPTIONS.keys() == accepted
    assert f"--precision <{'|'.join(BACKENDS[format].precisions)}>" in help_text


@pytest.mark.parametrize(
    ("command", "rejected_runtimes"),
    [
        ("verify", {"torch", "cuda"}),
        ("predict", {"torch", "cuda"}),
        ("bench", {"mil"}),
        ("tune", RUNTIMES.keys() - {"ort", "openvino"}),
        ("export onnx", RUNTIMES.keys() - {"ort", "openvino"}),
    ],
)
def test_help_lists_only_accepted_runtimes(cli, command, rejected_runtimes):
    choices = re.search(r"--runtime <(.+?)>", cli(*command.split(), "--help").out)[1]
    assert set(choices.split("|")) == RUNTIMES.keys() - rejected_runtimes
