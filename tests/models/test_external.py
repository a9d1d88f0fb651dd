"""Building the model that --model names, and loading its weights."""

from pathlib import Path

import pytest
import torch

import own_models
import repmaf
from repmaf.options.parsers import parse_key_value_pairs
from support import build_tiny_checkpoint, randomize_batch_norms

MODELS_FILE = own_models.__file__
CLASSIFIER_OPTIONS = {"model": f"{MODELS_FILE}:Classifier", "input_size": (8, 8)}


def find_source_location(text):
    lines = Path(MODELS_FILE).read_text().splitlines()
    line_number = next(number for number, line in enumerate(lines, 1) if text in line)
    return f"{MODELS_FILE}, line {line_number}"


def add_prefix(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights, other: weights,
        lambda weights, other: {"state_dict": add_prefix("module._orig_mod.", weights), "epoch": 3},
        lambda weights, other: {"model": other, "model_ema": weights},
    ],
)
def test_load_checkpoint_finds_external_weights_in_trainer_layouts(wrap, tmp_path):
    expected, other = (
        randomize_batch_norms(own_models.Classifier(), seed).state_dict() for seed in (0, 1)
    )
    torch.save(wrap(expected, other), tmp_path / "a.pth")
    actual = repmaf.load_checkpoint(
        tmp_path / "a.pth", **CLASSIFIER_OPTIONS
    ).model.module.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (
            "raise_error",
            find_source_location("The line that raises") + ": ValueError: no such depth",
        ),
        (
            "Branching",
            find_source_location("Data-dependent control flow") + ": its control flow depends",
        ),
        ("Unbatched", "must have the batch first"),
        ("Clasifier", "no attribute named Clasifier. Did you mean Classifier?"),
        ("torch.pi", "not callable"),
        ("Unit", find_source_location("def __init__(self, in_channels") + ": TypeError"),
    ],
)
def test_export_reports_user_code_error_in_one_line_with_location(factory, expected, cli, tmp_path):
    options = (
        "--model",
        f"{MODELS_FILE}:{factory}",
        "--input-size",
        "8x8",
        "-o",
        tmp_path / "a.onnx",
    )
    result = cli("export", "onnx", *options)
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert expected in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x = 1\ndef make(:\n", "line 2: SyntaxError"),
        ("import sibling_of_net\nimport not_installed\n", "line 2: ModuleNotFoundError"),
        ("import sys\n\nsys.exit(1)\n", "line 3: SystemExit"),
    ],
)
def test_inspect_reports_import_error_with_file_and_line(text, expected, cli, tmp_path):
    (tmp_path / "sibling_of_net.py").write_text("")
    (tmp_path / "net.py").write_text(text)
    result = cli("inspect", "--model", f"{tmp_path / 'net.py'}:make")
    assert (result.code, f"{tmp_path / 'net.py'}, {expected}" in result.err) == (2, True)


def test_inspect_reports_shape_mismatch_with_key_and_class_location(cli, tmp_path):
    torch.save(own_models.Classifier(classes=5).state_dict(), tmp_path / "a.pth")
    result = cli("inspect", tmp_path / "a.pth", "--model", "own_models:Classifier")
    assert (result.code, find_source_location("def __init__(self, classes") in result.err) == (
        2,
        True,
    )
    assert "head.weight has shape [5, 16, 1, 1], where [3, 16, 1, 1]" in result.err


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("{}:make", {}),
        ("timm:{}:make", {}),
        ("timm:local-dir:resnet18", {}),
        ("timm:resnet18", {"checkpoint_path": "other.pth"}),
    ],
)
def test_load_checkpoint_rejects_spec_that_names_code_or_files(name, arguments, tmp_path):
    (code := tmp_path / "payload.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    build_tiny_checkpoint().save(path := tmp_path / "a.pth")
    spec = {"name": name.format(code), "arguments": arguments}
    torch.save(torch.load(path) | {"spec": spec}, path)
    with pytest.raises(
        repmaf.InputError,
        match=r"imports code only from --model|has no model|--model-arg doesn't accept",
    ):
        repmaf.load_checkpoint(path)
    assert not (tmp_path / "ran").exists()


def test_train_rejects_recipe_that_names_code(color_dataset, tmp_path):
    (tmp_path / "a.toml").write_text('model = "net.py:make"')
    with pytest.raises(repmaf.InputError, match="imports code only from --model"):
        repmaf.train(color_dataset, tmp_path / "run", recipe=tmp_path / "a.toml")


def test_parse_key_value_pairs_reads_literals_and_strings():
    arguments = ["a=3", "b = false", "c=relu", "d=(1, 2)", "e=1e-3", "f=None", "g=x=y", "h=1,2"]
    values = [3, False, "relu", (1, 2), 0.001, None, "x=y", (1, 2)]
    actual = parse_key_value_pairs("--model-arg", arguments)
    assert actual == dict(zip("abcdefgh", values, strict=True))
