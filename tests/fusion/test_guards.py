"""Guards on the batch size, shape caches, and weights that hooks compute."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import repmaf

SHAPE = (3, 6, 6)


class ConvWithFunction(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 2, 3), function

    def forward(self, x):
        return self.function(self.conv(x))


class GridCache(nn.Module):
    """Caches a non-leaf tensor for each input shape."""

    def __init__(self):
        super().__init__()
        self.scale, self.shape, self.grid = nn.Parameter(torch.tensor(2.0)), None, None

    def forward(self, x):
        if self.shape != x.shape:
            self.shape, self.grid = x.shape, self.scale * torch.arange(x.shape[-1])
        return x + self.grid


def assert_fused_matches(model, batch_sizes):
    fused = repmaf.fuse(model, torch.randn(2, *SHAPE))[0]
    for batch_size in batch_sizes:
        x = torch.randn(batch_size, *SHAPE)
        torch.testing.assert_close(fused(x), model(x))


def add_one_with_batch_guard(x):
    torch._check(x.shape[0] <= 32)
    return x + 1


@pytest.mark.parametrize(
    ("function", "guard", "batch_size"),
    [
        (lambda x: torch.cat([part.relu() for part in x.split(16)]), r"// 16\)? == 1", 17),
        (lambda x: x.relu() if x.shape[0] > 8 else x + 1, "batch_size <= 8", 9),
        (lambda x: x.relu() if x.shape[0] % 2 else x + 1, r"% 2\)? == 0", 3),
        (lambda x: x.relu() if x.shape[0] == 4096 else x + 1, "batch_size != 4096", 4096),
        (lambda x: x + torch.tensor(1.0 if x.shape[0] < 5 else 2.0), "batch_size < 5", 5),
        (add_one_with_batch_guard, "batch_size <= 32", 33),
    ],
)
def test_fuse_rejects_guard_that_changes_graph(function, guard, batch_size):
    with pytest.raises(repmaf.InputError, match=rf"{guard}.* batch of {batch_size}\. Remove"):
        repmaf.fuse(ConvWithFunction(function), torch.randn(1, *SHAPE))


def test_fuse_rejects_len_of_batch():
    model = ConvWithFunction(lambda x: x.relu() if len(x) > 8 else x + 1)
    with pytest.raises(repmaf.InputError, match=r"only one batch size.*x\.shape\[0\]"):
        repmaf.fuse(model, torch.randn(1, *SHAPE))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.contiguous().relu() if x.numel() < 2**8 else x.relu(),
        lambda x: x.relu() if x.shape[0] <= 65535 else x,
    ],
)
def test_fuse_accepts_guard_that_keeps_graph_up_to_max_batch(function):
    assert_fused_matches(ConvWithFunction(function), (1, 2, 40))


@pytest.mark.parametrize("cached_batch_size", [1, 2, 8])
def test_fuse_accepts_filled_shape_cache_and_leaves_it_unchanged(cached_batch_size):
    model = GridCache()
    model(torch.randn(cached_batch_size, *SHAPE))
    shape, grid = model.shape, model.grid
    repmaf.fuse(model, torch.randn(2, *SHAPE))
    assert model.shape is shape
    assert model.grid is grid
    assert_fused_matches(model, (1, 2, 8))


def test_export_accepts_shape_cache_and_does_not_populate_it(tmp_path):
    model = GridCache()
    assert repmaf.export(model, tmp_path / "a.onnx", example=torch.randn(1, *SHAPE)).parity.passed
    assert (model.shape, model.grid) == (None, None)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        # One value for each sample, on every input, but the graph can't know that.
        (lambda x: x[x.flatten(1)[:, 0] < 1e9], "depends on the input's values"),
        (lambda x: x.flatten()[:2], r"is \[2\] for a batch of 1"),
        (lambda x: x.flatten(1) @ x.flatten(1).T, r"\[batch, 1\] for a batch of 1"),
    ],
)
def test_export_rejects_output_without_fixed_sample_shape(function, message, tmp_path):
    with pytest.raises(repmaf.InputError, match=message):
        repmaf.export(
            ConvWithFunction(function), tmp_path / "a.onnx", example=torch.randn(1, *SHAPE)
        )


def test_export_accepts_weights_computed_by_hooks(tmp_path):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = nn.Sequential(
            nn.utils.weight_norm(nn.Conv2d(3, 4, 1)),
            nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)),
            prune.l1_unstructured(nn.Conv2d(4, 4, 3), "weight", 0.5),
        )
    x = torch.randn(2, *SHAPE)
    model(x)
    model.eval()[0].weight_g.data *= 2  # The cached `weight` is now stale.
    assert repmaf.export(model, tmp_path / "a.onnx", example=x).parity.passed
    assert_fused_matches(model, (3,))
