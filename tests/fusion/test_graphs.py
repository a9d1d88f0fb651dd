"""The graph pass, on user-defined module classes."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import repmaf
from support import build_tiny_network, randomize_batch_norms

CHANNELS = 4


class Block(nn.Module):
    def __init__(self, compute, **layers):
        super().__init__()
        self.compute = compute
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.compute(self, x)


class Parallel(nn.ModuleList):
    """Independent blocks on one input, so that one trace covers all of them."""

    def forward(self, x):
        return [block(x) for block in self]


def build_conv(size=3, in_channels=CHANNELS, out_channels=CHANNELS, **geometry):
    sides = (size, size) if isinstance(size, int) else size
    geometry.setdefault("padding", [geometry.get("dilation", 1) * (side // 2) for side in sides])
    return nn.Conv2d(in_channels, out_channels, size, **geometry)


def build_norm():
    return nn.BatchNorm2d(CHANNELS)


def build_sum(*branches):
    return Block(lambda m, x: sum(branch(x) for branch in m.parts), parts=nn.ModuleList(branches))


def fuse_and_compare_outputs(model, shape=(CHANNELS, 9, 8)):
    model = randomize_batch_norms(model).double()
    x = torch.randn(3, *shape, dtype=torch.float64)
    fused, report = repmaf.fuse(model, x[:1])
    with torch.no_grad():
        for batch in (x, x[:1]):
            expected = model(batch.clone())
            torch.testing.assert_close(fused(batch.clone()), expected, rtol=1e-10, atol=1e-10)
    return fused, report


def add_in_place(m, x):
    y = m.a(x)
    y += m.b(x)
    y -= x
    return y.mul_(2)


def apply_frozen_norm(m, x):
    scale = m.n.weight.reshape(1, -1, 1, 1) * m.n.running_var.reshape(1, -1, 1, 1).rsqrt()
    return m.a(x) * scale + m.n.bias.reshape(-1, 1, 1)


def add_shared_intermediate(m, x):
    y = m.a(x)
    return m.b(x) + y + m.n(y)


def build_scale():
    return nn.Parameter(torch.randn(CHANNELS, 1, 1))


FUSABLE = {
    "sizes": lambda: build_sum(build_conv(5), build_conv(3), build_conv(1), build_norm()),
    "asymmetric": lambda: build_sum(build_conv((1, 3)), build_conv((3, 1)), build_conv(3)),
    "dilated": lambda: build_sum(
        build_conv(7), build_conv(3, dilation=3), build_conv(3, dilation=2)
    ),
    "dilated alike": lambda: build_sum(build_conv(3, dilation=2), build_conv(1), nn.Identity()),
    "groups": lambda: build_sum(
        build_conv(3, groups=2),
        build_conv(3, groups=CHANNELS),
        build_conv(1, groups=2),
        build_norm(),
    ),
    "strides": lambda: build_sum(
        build_conv(3, stride=2), build_conv(1, stride=2), nn.AvgPool2d(3, 2, 1)
    ),
    "even": lambda: build_sum(build_conv(4, padding="same"), build_conv(2, padding="same")),
    "reflected": lambda: build_sum(
        build_conv(3, padding_mode="reflect"), build_conv(1), build_norm()
    ),
    "norm after": lambda: nn.Sequential(
        build_sum(build_conv(3), build_conv(1), nn.Identity()), build_norm()
    ),
    "norm before": lambda: nn.Sequential(build_norm(), build_sum(build_conv(1), nn.Identity())),
    "1x1 first": lambda: build_sum(
        build_conv(3), nn.Sequential(build_conv(1, CHANNELS, 1, bias=False), build_conv(3, 1))
    ),
    "1x1 then pool": lambda: build_sum(
        build_conv(3),
        nn.Sequential(build_conv(1, padding=1), build_norm(), nn.AvgPool2d(3, 1), build_norm()),
    ),
    "dropout": lambda: nn.Sequential(build_conv(3), nn.Dropout2d(), build_norm()),
    "in place": lambda: Block(add_in_place, a=build_conv(3), b=build_conv(1)),
    "difference": lambda: Block(
        lambda m, x: x + m.s * (m.a(x) - m.n(x)),
        a=build_conv(3, groups=CHANNELS),
        n=build_norm(),
        s=build_scale(),
    ),
    "arithmetic": lambda: Block(
        lambda m, x: torch.add(1 - m.a(x), -x / m.s, alpha=3), a=build_conv(3), s=build_scale()
    ),
    "stacked": lambda: Block(lambda m, x: torch.stack([m.a(x), x]).mean(0), a=build_conv(3)),
    "concatenated": lambda: Block(
        lambda m, x: m.c(torch.cat([m.a(x), m.b(x)], 1)),
        a=build_conv(3),
        b=build_conv(1),
        c=build_conv(1, 2 * CHANNELS),
    ),
    "frozen norm": lambda: Block(apply_frozen_norm, a=build_conv(3), n=build_norm()),
    "shared inner": lambda: Block(
        add_shared_intermediate, a=build_conv(3), b=build_conv(1), n=build_norm()
    ),
    "among others": lambda: Block(
        lambda m, x: m.a(x) + x.sin() + m.b(x), a=build_conv(3), b=build_conv(1)
    ),
}


def mutate_through_view(m, x):
    y = m.a(x)
    y[:, :2].relu_()
    return y + m.b(x)


UNFUSABLE = {
    "relu in 0.parts.1.1 is a non-linearity": lambda: build_sum(
        build_conv(3), nn.Sequential(build_conv(1), nn.ReLU())
    ),
    "the border would differ": lambda: nn.Sequential(build_conv(1), build_norm(), build_conv(3)),
    "different divisor at the border": lambda: build_sum(
        build_conv(3), nn.AvgPool2d(3, 1, 1, count_include_pad=False)
    ),
    "differ in padding mode": lambda: build_sum(
        build_conv(3), build_conv(3, padding_mode="reflect")
    ),
    "the result of 4.a is used elsewhere": lambda: Block(
        lambda m, x: ((y := m.a(x)) + m.b(x), y), a=build_conv(3), b=build_conv(1)
    ),
    "would cost more": lambda: build_sum(build_conv(3), build_conv(3, dilation=3)),
    "pads with a nonzero value": lambda: Block(
        lambda m, x: m.a(functional.pad(x, [1] * 4, value=1.0)) + m.b(x),
        a=build_conv(3, padding=0),
        b=build_conv(1),
    ),
    "relu in 7 is a non-linearity": lambda: Block(
        mutate_through_view, a=build_conv(1), b=build_conv(3)
    ),
    "is a non-linearity": lambda: build_sum(
        build_conv(3), nn.BatchNorm2d(CHANNELS, track_running_stats=False)
    ),
}


def count_convolutions(fused, index):
    layers = (name for name, layer in fused.named_modules() if isinstance(layer, nn.Conv2d))
    names = [
        *layers,
        *(name for name, x in fused.named_parameters() if x.ndim == 4 and "fused" not in name),
    ]
    return sum(name.startswith(f"{index}.") for name in names)


@pytest.fixture(scope="module")
def fusion_result():
    torch.manual_seed(0)
    return fuse_and_compare_outputs(Parallel(build() for build in FUSABLE.values()))


@pytest.fixture(scope="module")
def unfused_reasons():
    torch.manual_seed(0)
    return fuse_and_compare_outputs(Parallel(build() for build in UNFUSABLE.values()))[1].unfused


def test_fuse_merges_each_linear_subgraph_into_one_conv(fusion_result):
    fused, report = fusion_result
    counts = {name: count_convolutions(fused, index) for index, name in enumerate(FUSABLE)}
    assert counts == dict.fromkeys(FUSABLE, 1)
    assert report.convolutions_after == len(FUSABLE)
    assert list(report.unfused) == [str(len(FUSABLE) - 1)]
    assert report.fused["0.parts.0.fused"] == tuple(f"0.parts.{n}" for n in range(4))


def test_fuse_reports_reason_under_unfused_module(unfused_reasons):
    for index, reason in enumerate(UNFUSABLE):
        reasons = [
            text for name, text in unfused_reasons.items() if name.partition(".")[0] == str(index)
        ]
        assert reason in " ".join(reasons)


def build_random_layer(generator, depth):
    size, dilation = [generator.choice([1, 3, 3, 5])] * 2, generator.choice([1, 1, 1, 2])
    mode = generator.choice(["zeros"] * 12 + ["replicate", "circular"])
    options = {
        "groups": generator.choice([1, 2, CHANNELS]),
        "bias": generator.random() < 0.5,
        "padding_mode": mode,
    }
    builders = [
        *[lambda: build_conv(size, dilation=dilation, **options)] * 8,
        lambda: build_conv(generator.choice([(1, 3), (3, 1)])),
        *[build_norm] * 2,
        nn.Identity,
        lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=generator.random() < 0.7),
        lambda: Block(lambda m, x: x * m.s - 1, s=build_scale()),
        lambda: nn.Sequential(nn.ZeroPad2d((1, 0, 0, 1)), build_conv(2, padding=0)),
        lambda: nn.Sequential(build_conv(1, padding=1), build_norm(), build_conv(3, padding=0)),
        lambda: generator.choice([nn.ReLU(), nn.MaxPool2d(3, 1, 1)]),
        *[lambda: RandomGraph(generator, depth - 1)] * 3 * (depth > 0),
    ]
    return generator.choice(builders)()


class RandomGraph(nn.Module):
    """Layers that each consume a random earlier value, and an in-place sum of some values."""

    def __init__(self, generator, depth, stride=1):
        super().__init__()
        count = generator.randint(2, 4)
        self.layers = nn.ModuleList(build_random_layer(generator, depth) for _ in range(count))
        self.source_indices = [
            generator.choice([0, 0, index, generator.randint(0, index)]) for index in range(count)
        ]
        output_indices = [
            n for n in range(count + 1) if n not in self.source_indices or generator.random() < 0.25
        ]
        self.terms = [(n, generator.choice([1, 1, -1, 0.5])) for n in output_indices]
        self.last = nn.ModuleList(
            build_conv(generator.choice([1, 3]), stride=2) if stride > 1 else nn.Identity()
            for _ in output_indices
        )

    def forward(self, x):
        values = [x]
        for layer, source in zip(self.layers, self.source_indices, strict=True):
            values.append(layer(values[source]))
        total = 0
        for (index, factor), last in zip(self.terms, self.last, strict=True):
            total += factor * last(values[index])
        return total


@pytest.mark.parametrize("seed", range(3))
def test_fuse_random_graph_is_exact_and_reports_reasons(seed, monkeypatch):
    # Report factorized layers too, so that every linear graph that stays unfused has a reason.
    monkeypatch.setattr("repmaf.fusion.graph_pass.CostLimitError", ())
    torch.manual_seed(seed)
    generator = random.Random(seed)
    graphs = Parallel(RandomGraph(generator, n % 2, 1 + (n % 5 == 0)) for n in range(25))
    fused, report = fuse_and_compare_outputs(graphs)
    explained = {name.partition(".")[0] for name in report.unfused}
    multi_conv = {str(n) for n in range(len(graphs)) if count_convolutions(fused, n) > 1}
    nonlinear = {
        str(index)
        for index, graph in enumerate(graphs)
        if any(isinstance(layer, nn.ReLU | nn.MaxPool2d) for layer in graph.modules())
    }
    assert set() < multi_conv - nonlinear <= explained
    assert 0 < len(multi_conv) < len(graphs)
    assert report.convolutions_after < report.convolutions_before


def test_fuse_does_not_report_residual_or_factorized_layers():
    def build_residual_branch(activation, stride=1):
        return nn.Sequential(
            build_conv(3, stride=stride), build_norm(), activation, build_conv(3), build_norm()
        )

    def apply_channels_last_mlp(module, x):
        return x + module.linear(functional.gelu(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)

    blocks = Parallel(
        [
            build_sum(nn.Identity(), build_residual_branch(nn.ReLU())),
            build_sum(
                nn.Sequential(build_conv(1, stride=2), build_norm()),
                build_residual_branch(nn.ReLU6(), 2),
            ),
            build_sum(nn.AvgPool2d(3, 2, 1), build_residual_branch(nn.PReLU(), 2)),
            build_sum(nn.Identity(), nn.Sequential(build_conv(3), nn.SiLU())),
            build_sum(
                nn.Sequential(nn.AvgPool2d(1, 2), build_conv(1)),
                build_residual_branch(nn.ReLU(), 2),
            ),
            nn.Sequential(build_conv(3, groups=CHANNELS), build_norm(), build_conv(1)),
            Block(apply_channels_last_mlp, linear=nn.Linear(CHANNELS, CHANNELS)),
        ]
    )
    assert fuse_and_compare_outputs(blocks)[1].unfused == {}


def test_fuse_merges_linear_layers():
    heads = build_sum(*(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)) for _ in range(2)))
    assert fuse_and_compare_outputs(heads, (6,))[1].parameters_after == 6 * 3 + 3


@pytest.mark.parametrize("name", ["dbb", "reptree-conv-qa"])
def test_graph_pass_matches_module_pass_on_builtin_blocks(name):
    graph_report = fuse_and_compare_outputs(build_tiny_network(name), (3, 9, 8))[1]
    module_report = repmaf.fuse(build_tiny_network(name))[1]
    assert (graph_report.parameters_after, graph_report.unfused) == (
        module_report.parameters_after,
        {},
    )


def test_fuse_uses_eval_mode_and_does_not_modify_model():
    model = randomize_batch_norms(
        nn.Sequential(build_conv(3), build_norm(), build_conv(1, groups=2), nn.ReLU())
    )
    x = torch.randn(2, CHANNELS, 5, 5)
    expected = model(x)
    original_state = copy.deepcopy(model.state_dict())
    fused = repmaf.fuse(model.train(), x)[0]
    torch.testing.assert_close(copy.deepcopy(fused)(x), expected)
    for parameter in fused.parameters():
        parameter.data.zero_()
    assert model.training
    torch.testing.assert_close(model.state_dict(), original_state, rtol=0, atol=0)
    with pytest.raises(AssertionError, match="size"):
        fused(x[:, :, :4])
    with pytest.raises(repmaf.InputError, match="needs an example"):
        repmaf.fuse(model)
