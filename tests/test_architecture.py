"""Rules on the source that import-linter can't express."""

import ast

import pytest

from repmaf.backends.registry import BACKENDS, RUNTIMES
from support import ROOT

PACKAGE = ROOT / "src/repmaf"
# "cuda" and "torch" are also a device type and a module name.
BACKEND_NAMES = (BACKENDS.keys() | RUNTIMES.keys()) - {"cuda", "torch"}
MODEL_TYPES = {"Network", "ExternalModel", "EnsembleModel", "ModelSpec", "ExternalModelSpec"}


def read_sources(*excluded_directories):
    sources = {
        path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
        for path in PACKAGE.rglob("*.py")
    }
    return {
        name: text for name, text in sources.items() if not name.startswith(excluded_directories)
    }


def has_backend_name_comparison(source):
    return any(
        isinstance(child, ast.Constant) and child.value in BACKEND_NAMES
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Compare | ast.MatchValue)
        for child in ast.walk(node)
    )


def has_model_type_check(source):
    return any(
        isinstance(child, ast.Name) and child.id in MODEL_TYPES
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "isinstance"
        for child in ast.walk(node)
    )


@pytest.mark.parametrize(
    ("rule", "violation", "exempt_directories"),
    [
        (has_backend_name_comparison, "if format in ('litert', 'ncnn'): pass", ("backends/",)),
        # These turn a user's module or a stored spec into an adapter.
        (has_model_type_check, "isinstance(model, Network)", ("models/", "checkpoints/")),
    ],
)
def test_source_has_no_forbidden_pattern(rule, violation, exempt_directories):
    assert rule(violation)
    assert [name for name, text in read_sources(*exempt_directories).items() if rule(text)] == []


def test_ncnn_is_named_in_at_most_four_files_outside_its_backend():
    names = [
        name for name, text in read_sources("backends/ncnn/").items() if "ncnn" in text.lower()
    ]
    assert 1 <= len(names) <= 4, names
