"""Checkpoints with objects of unknown classes, and whole pickled modules."""

import argparse
import collections
import dataclasses
import enum
import functools
import pickle
import sys
import types
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import repmaf
from repmaf.checkpoints.unpickling import read_tensors_file
from support import randomize_batch_norms


class Pooling(enum.Enum):
    MEAN = "mean"
    MAX = "amax"


class Config(dict):
    pass


class History(list):
    pass


@dataclasses.dataclass(slots=True)
class TrainingState:
    weights: object


class Net(nn.Module):
    """A module with a shared layer, a non-persistent buffer, and behavior-changing attributes."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.first = self.second = nn.Conv2d(4, 4, 1)
        self.register_buffer("offset", torch.tensor(0.5), persistent=False)
        self.gains = [torch.tensor(1.0)]
        self.mode = "nearest"
        self.activation = functional.silu
        self.pooling = Pooling.MEAN

    def forward(self, x):
        x = self.second(self.activation(self.first(self.body(x + self.offset))))
        x = functional.interpolate(x * self.gains[0], (5, 5), mode=self.mode)
        return getattr(x, self.pooling.value)(2)


FACTORY = {"model": f"{__name__}:Net", "input_size": (8, 8)}
INPUT = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


@pytest.fixture
def model():
    torch.manual_seed(1)
    return randomize_batch_norms(Net())


def assert_loads_as(path, expected):
    checkpoint = repmaf.load_checkpoint(path, **FACTORY)
    torch.testing.assert_close(checkpoint.model(INPUT), expected(INPUT), rtol=0, atol=0)
    return checkpoint


SAVE_OPTIONS = [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]


@pytest.mark.parametrize("options", SAVE_OPTIONS)
@pytest.mark.parametrize("container", [lambda x: Config(model=x), TrainingState])
def test_load_checkpoint_skips_unknown_objects(container, options, model, path):
    objects = [
        argparse.Namespace(output=Path("runs"), pooling=Pooling.MAX, config=Config(size=1)),
        collections.defaultdict(list, {(1, (2,)): History([np.float32(1), np.arange(3)])}),
        torch.optim.Adam(model.parameters()),
        functools.partial(functional.relu, inplace=True),
        {frozenset([1]): {b"bytes", 1j}, 0.5: range(3), "dtype": torch.half},
        torch.eye(2).to_sparse(),
    ]
    torch.save([container(model.state_dict()), objects], path, **options)
    assert assert_loads_as(path, model).notes == ()


@pytest.mark.parametrize("options", SAVE_OPTIONS)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: {"model": Net(), "ema": model},
        lambda model: {"model": nn.DataParallel(model), "ema": None},
        lambda model: {"ema": types.SimpleNamespace(source=(raw := Net()), ema=model), "raw": raw},
    ],
)
def test_load_checkpoint_reads_fp16_pickled_module(wrap, options, model, path):
    with warnings.catch_warnings(action="ignore"):
        torch.save(wrap(model.half()), path, **options)
    assert_loads_as(path, model.float())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("body.1.eps", 0.1),
        ("body.0.stride", (2, 2)),
        ("offset", torch.tensor(2.0)),
        ("gains", [torch.tensor(3.0)]),
        ("mode", "bilinear"),
    ],
)
def test_pickled_attribute_replaces_built_value_and_is_saved(name, value, model, path):
    parent, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(parent), attribute, value)
    torch.save(model, path)
    checkpoint = assert_loads_as(path, model)
    assert name in checkpoint.notes[0]
    checkpoint.save(path)
    assert_loads_as(path, model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda model: model.body.add_module("2", nn.SiLU()),
            "body.2 is SiLU in the file and ReLU",
        ),
        (lambda model: model.body.append(nn.Tanh()), "body.3 is Tanh in the file and absent"),
        (lambda model: setattr(model, "activation", torch.tanh), "activation is tanh in the file"),
        (lambda model: setattr(model, "activation", functional.relu), "activation is relu in"),
        (lambda model: setattr(model, "pooling", Pooling.MAX), "pooling is amax in the file"),
    ],
)
def test_pickled_module_with_other_code_is_rejected(change, message, model, path):
    change(model)
    torch.save(model, path)
    with pytest.raises(repmaf.InputError, match=message):
        repmaf.load_checkpoint(path, **FACTORY)


def test_pickled_sync_batch_norm_loads_as_batch_norm(model, path):
    torch.save(nn.SyncBatchNorm.convert_sync_batchnorm(model), path)
    assert_loads_as(path, model)


@pytest.mark.parametrize(
    "build", [Net, lambda: repmaf.build_model("vgg", widths=(8,), depths=(1,))]
)
def test_pickled_module_requires_model_option(build, path):
    torch.save({"model": build()}, path)
    with pytest.raises(repmaf.InputError, match=r"[Aa]dd --model"):
        repmaf.load_checkpoint(path)


def test_load_checkpoint_does_not_import_module_of_pickled_class(model, path, monkeypatch):
    (path.parent / "trainer_config.py").write_text("class Config: ...")
    monkeypatch.syspath_prepend(path.parent)
    torch.save([model.state_dict(), __import__("trainer_config").Config()], path)
    del sys.modules["trainer_config"]
    assert_loads_as(path, model)
    assert "trainer_config" not in sys.modules


def test_load_checkpoint_bounds_cyclic_and_repeated_containers(model, path):
    cycle = Config()
    repeated = ()
    cycle["self"] = cycle
    for _ in range(60):
        repeated = (repeated, repeated)
    torch.save({"model": model.state_dict(), "cycle": cycle, "format": repeated}, path)
    assert_loads_as(path, model)


def test_read_tensors_file_accepts_deeply_nested_key(path):
    key = pickle.EMPTY_TUPLE + pickle.TUPLE1 * 100_000
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/version", "3")
        archive.writestr("model/data.pkl", b"\x80\x02}" + key + b"Ns.")
    assert list(read_tensors_file(path).values()) == [None]


def test_pickled_module_that_contains_itself_is_rejected(model, path):
    model.body.add_module("parent", model)
    torch.save(model, path)
    with pytest.raises(repmaf.InputError, match="contains itself"):
        repmaf.load_checkpoint(path, **FACTORY)


@pytest.mark.parametrize("options", SAVE_OPTIONS)
def test_read_tensors_file_equals_torch_load(options, path):
    base = torch.arange(24.0).view(2, 3, 4)
    dtypes = torch.bfloat16, torch.int8, torch.bool, torch.float64, torch.complex64
    expected = {
        "views": [base[1, :, ::2], base.permute(2, 0, 1), base[:0], torch.empty(0), base[0, 0, 1]],
        "dtypes": [base.to(dtype) for dtype in dtypes],
        "buffer": nn.Buffer(base.clone()),
        "numbers": {0: (1, -(2**70), 0.5, True)},
    }
    torch.save(expected, path, **options)
    actual = read_tensors_file(path)
    assert actual.pop("numbers") == expected.pop("numbers")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(repmaf.InputError, match="truncated or corrupt"):
        read_tensors_file(path)


def test_torchscript_file_is_rejected(path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(nn.ReLU(), torch.ones(1)), path)
    with pytest.raises(repmaf.InputError, match="TorchScript program"):
        read_tensors_file(path)


@pytest.mark.parametrize("keeps_other_keys", [True, False])
def test_fused_state_dict_is_reported_as_fused(keeps_other_keys, model, path):
    weights = {k: x for k, x in model.state_dict().items() if not k.startswith("body.")}
    fused = nn.Conv2d(3, 4, 3).state_dict(prefix="body.reparam.")
    torch.save(fused | weights if keeps_other_keys else fused, path)
    with pytest.raises(repmaf.InputError, match="its weights are fused, and the model is not"):
        repmaf.load_checkpoint(path, **FACTORY)
