"""The built-in networks and their specs."""

import numpy as np
import pytest
import torch

import repmaf
from repmaf.fusion.fusing import count_parameters
from repmaf.fusion.layers import MultiHeadUnit, crop_to_match_size, max_pool_2x2, upsample_2x
from repmaf.models.network import build_meta_network
from repmaf.models.spec import ARCHITECTURES, get_named_spec
from support import build_tiny_network, compute_logits, generate_noise

# The counts of the paper's published code.
PARAMETER_COUNTS = {
    "vgg": 3_663_562,
    "vgg-se": 3_737_862,
    "repvgg": 4_075_210,
    "repvgg-se": 4_149_510,
    "repvgg-se1": 4_654_730,
    "birepvgg": 8_140_362,
    "birepvgg-se": 8_288_962,
    "repmaf-v1": 8_252_990,
    "repmaf-v2": 8_325_182,
}


@pytest.mark.parametrize(("name", "count"), PARAMETER_COUNTS.items())
def test_parameter_count_matches_published_code(name, count):
    assert count_parameters(build_meta_network(get_named_spec(name))) == count


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_backward_reaches_every_parameter_at_odd_input_size(name):
    model = build_tiny_network(name, classes=5).train()
    logits = model(torch.from_numpy(generate_noise(4, 3, 23, 14)))
    logits.square().sum().backward()
    assert logits.shape == (4, 5)
    assert [key for key, value in model.named_parameters() if value.grad is None] == []


@pytest.mark.parametrize(
    ("name", "expected_sides"),
    [("repmaf-v2", [16, 8]), ("repmaf-v2-16-16", [16, 16]), ("repmaf-v2-8-8", [8, 8])],
)
def test_unit_resolutions_match_paper_table_3(name, expected_sides):
    model = build_tiny_network(name)
    actual_sides = []
    for unit in (model.stage1[0].first, model.stage1[0].second):
        unit.register_forward_hook(lambda _, inputs, output: actual_sides.append(output.shape[-1]))
    compute_logits(model, generate_noise(1, 3, 32, 32))
    assert actual_sides == expected_sides


def test_pool_and_upsample_keep_last_row_and_column_of_odd_map():
    x = torch.arange(9.0).view(1, 1, 3, 3)
    assert crop_to_match_size(upsample_2x(max_pool_2x2(x)), x)[0, 0].tolist() == [
        [4, 4, 5],
        [4, 4, 5],
        [7, 7, 8],
    ]


def test_seed_determines_weights_and_preserves_global_rng():
    rng_state = torch.get_rng_state()
    batch = generate_noise(1, 3, 8, 8)
    first, repeated, other = (
        compute_logits(build_tiny_network(seed=seed), batch) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet", {}, "Choose from: vgg"),
        ("repvgg_qa", {}, "Did you mean repvgg-qa"),
        ("vgg", {"widths": (8, 8)}, "widths has 2 entries, but depths has 4"),
        ("vgg", {"widths": (0,), "depths": (1,)}, "greater than or equal to 1"),
        ("vgg", {"widths": (8192,), "depths": (50,)}, "The limit is 500,000,000"),
    ],
)
def test_build_model_rejects_invalid_spec(name, options, message):
    with pytest.raises(repmaf.InputError, match=message):
        repmaf.build_model(name, **options)


def test_head_dropout_disables_same_head_in_every_block():
    model = build_tiny_network("reptree-dropout").train()
    batch = generate_noise(4, 3, 8, 8)
    dropped_heads = set()
    blocks = [module for module in model.modules() if isinstance(module, MultiHeadUnit)]
    for seed in range(12):
        torch.manual_seed(seed)
        model.zero_grad()
        model(torch.from_numpy(batch)).square().sum().backward()
        inactive = [[not unit.dense.conv.weight.grad.any() for unit in x.units] for x in blocks]
        assert inactive == [inactive[0]] * 3
        assert sum(inactive[0]) == 1
        dropped_heads.add(inactive[0].index(True))
    assert dropped_heads == {0, 1, 2}


def test_reptree_projection_is_initialized_to_mean():
    heads = build_tiny_network("reptree-conv").stage1[0].unit
    x = torch.from_numpy(generate_noise(2, 8, 5, 5))
    torch.testing.assert_close(heads(x), torch.stack([unit(x) for unit in heads.units]).mean(0))


@pytest.mark.parametrize(
    ("size", "expected_size"),
    [
        ((32, 32), (16, 16)),
        ((64, 64), (16, 16)),
        ((96, 128), (12, 16)),
        ((168, 224), (11, 14)),
        ((480, 640), (15, 20)),
        ((4, 2048), (2, 1024)),
    ],
)
def test_adapt_to_input_size_sets_final_feature_map_size(size, expected_size):
    network = build_meta_network(get_named_spec("vgg").adapt_to_input_size(size)).eval()
    assert (
        network.trace_outputs(torch.empty(1, 3, *size, device="meta"))[-2].shape[2:]
        == expected_size
    )
