"""A corrupt checkpoint or manifest either loads or is rejected with an error message."""

import copy
import json
import os
import sys
import zipfile
from contextlib import suppress

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import repmaf
from repmaf.backends.onnx.artifact import ROW_ORDERS_KEY
from repmaf.checkpoints.published import to_published_key
from repmaf.graph.protos import get_metadata, set_metadata
from repmaf.manifest.schema import MANIFEST_KEY
from repmaf.models.adapter import SPEC_KEY
from support import ROOT, build_tiny_network, run_python

EXAMPLE_COUNT = int(os.environ.get("REPMAF_FUZZ_EXAMPLES", 100))
_PLAIN_VALUES = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        3,
        2**31,
        10**30,
        0.5,
        float("nan"),
        "",
        "x",
        "\ud800",
        [],
        {},
        [[]],
        [7],
    ]
)
_TENSORS = st.builds(
    torch.ones,
    st.lists(st.sampled_from([0, 1, 3, 8]), max_size=5),
    dtype=st.sampled_from([torch.float32, torch.int64, torch.bool, torch.complex64]),
) | st.sampled_from([torch.ones(8, 8).to_sparse(), torch.ones(8, device="meta")])


def mutate_tree(tree, data, values):
    """Return a copy of `tree` in which one node, at any depth, is replaced, removed or renamed."""
    if not (isinstance(tree, dict | list | tuple) and tree):
        return data.draw(values)
    tree = list(tree) if isinstance(tree, tuple) else copy.copy(tree)
    key = data.draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree))))
    action = data.draw(st.sampled_from(["descend"] * 5 + ["replace", "remove", "rename"]))
    if action == "descend":
        tree[key] = mutate_tree(tree[key], data, values)
    elif action == "replace":
        tree[key] = data.draw(values)
    elif action == "rename" and isinstance(tree, dict):
        names = [0, None, f"{key}.0", f"module.{key}", str(key).replace("0", "99999999", 1)]
        tree[data.draw(st.sampled_from(names))] = tree.pop(key)
    else:
        del tree[key]
    return tree


@pytest.fixture(scope="module")
def layouts(checkpoint):
    weights = build_tiny_network().state_dict()
    published = {to_published_key(key): value for key, value in weights.items() if key != SPEC_KEY}
    return [torch.load(checkpoint), dict(weights), published, {"model": published, "epoch": 3}]


@settings(max_examples=EXAMPLE_COUNT)
@given(data=st.data())
def test_load_checkpoint_accepts_or_rejects_corrupt_file(layouts, tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "corrupt.pth"
    layout = layouts[data.draw(st.integers(0, len(layouts) - 1))]
    torch.save(mutate_tree(layout, data, _PLAIN_VALUES | _TENSORS), path)
    with suppress(repmaf.InputError):
        checkpoint = repmaf.load_checkpoint(path)
        assert checkpoint.model(torch.zeros(1, 3, 8, 8)).shape == (1, len(checkpoint.labels))


@settings(max_examples=EXAMPLE_COUNT)
@given(data=st.data())
def test_verify_accepts_or_rejects_corrupt_manifest(
    lowered_onnx, int8_onnx, tmp_path_factory, data
):
    source, key = data.draw(
        st.sampled_from(
            [
                (lowered_onnx, MANIFEST_KEY),
                (int8_onnx, MANIFEST_KEY),
                (lowered_onnx, ROW_ORDERS_KEY),
            ]
        )
    )
    model = onnx.load(source)
    path = tmp_path_factory.getbasetemp() / "corrupt.onnx"
    fields = mutate_tree(json.loads(get_metadata(model)[key]), data, _PLAIN_VALUES)
    set_metadata(model, key, json.dumps(fields))
    onnx.save(model, path)
    with suppress(repmaf.InputError, repmaf.ParityError):
        assert repmaf.verify(path, threads=1).passed


# The limit is 1 GiB more than the process uses after its imports.
_MEMORY_LIMITED_SCRIPT = """
import resource, sys, psutil, timm, repmaf.checkpoints.loading, repmaf.api.verify
limit = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    try:
        (repmaf.verify if path.endswith(".onnx") else repmaf.load_checkpoint)(path)
    except repmaf.InputError as error:
        print(error)
"""


def replace_nested_value(tree, key_path, value):
    """Return a copy of `tree` with `value` at the dot-separated `key_path`."""
    first, _, rest = key_path.partition(".")
    return {**tree, first: replace_nested_value(tree[first], rest, value) if rest else value}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_oversized_fields_are_rejected_under_memory_limit(checkpoint, plain_onnx, tmp_path):
    expected = {}
    network = torch.load(checkpoint)
    vit = torch.load(ROOT / "tests/stored/checkpoint-v1-ensemble.pth")
    for content, key_path, value, message in [
        (network, "spec.widths", [2**20, 2**20], "widths"),
        (network, "spec.widths", [8192, 8192], "limit"),
        (network, "spec.depths", [10**9, 1], "over 1000 blocks"),
        (network, "preprocessing.size", [10**6, 10**6], "size"),
        (
            network,
            "weights.x",
            torch.zeros(1).expand(2**20, 2**20),
            "more values than the file stores",
        ),
        (vit, "spec.arguments.embed_dim", 2**12, "over 4x as many parameters"),
        (vit, "spec.arguments.depth", 10**4, "over 4x as many parameters"),
        (vit, "spec.arguments.depth", 10**10, "at most"),
    ]:
        path = tmp_path / f"{len(expected)}.pth"
        torch.save(replace_nested_value(content, key_path, value), path)
        expected[path] = message
    path = tmp_path / "bomb.pth"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", bytes(10**7))
    expected[path] = "times its size"
    model = onnx.load(plain_onnx)
    fields = json.loads(get_metadata(model)[MANIFEST_KEY])
    for key_path, value, message in [
        ("input.preprocessing.size", [10**6, 10**6], "size"),
        ("input.preprocessing.size", [2048, 2048], "but its manifest has"),
        ("input.tensors", [{"name": "x", "shape": [10**6, 10**6]}], "values"),
        ("lowering.chunk", 10**9, "chunk"),
    ]:
        set_metadata(model, MANIFEST_KEY, json.dumps(replace_nested_value(fields, key_path, value)))
        path = tmp_path / f"{len(expected)}.onnx"
        onnx.save(model, path)
        expected[path] = message
    process = run_python("-c", _MEMORY_LIMITED_SCRIPT, *expected)
    assert process.returncode == 0, process.stderr
    for line, message in zip(process.stdout.splitlines(), expected.values(), strict=True):
        assert message in line.replace(str(tmp_path), "")
