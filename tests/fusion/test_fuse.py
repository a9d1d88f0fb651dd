"""Fusion of the built-in networks."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import repmaf
from repmaf.models.fusing import fuse_branches_only
from repmaf.models.spec import ARCHITECTURES
from support import build_tiny_network, compute_logits, generate_noise


@pytest.mark.parametrize("name", [*ARCHITECTURES, "strided:repmss"])
@settings(max_examples=4)
@given(height=st.integers(4, 21), width=st.integers(4, 21), seed=st.integers(0, 999))
def test_fuse_is_exact_and_removes_batch_norm(name, height, width, seed):
    model, batch = (
        build_tiny_network(name, seed=seed).double(),
        generate_noise(3, 3, height, width, seed=seed),
    )
    for fused in (repmaf.fuse(model)[0], fuse_branches_only(model)):
        np.testing.assert_allclose(
            compute_logits(fused, batch), compute_logits(model, batch), atol=1e-12
        )
        assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())


def test_fuse_does_not_modify_input_model():
    model = build_tiny_network().train()
    original_state = copy.deepcopy(model.state_dict())
    fused, _ = repmaf.fuse(model)
    for parameter in fused.parameters():
        parameter.data.zero_()
    assert model.training
    assert not fused.training
    torch.testing.assert_close(model.state_dict(), original_state, rtol=0, atol=0)


def test_fuse_is_idempotent():
    once, _ = repmaf.fuse(build_tiny_network())
    twice, report = repmaf.fuse(once)
    assert report.parameters_after == report.parameters_before
    assert np.array_equal(
        *(compute_logits(model, generate_noise(1, 3, 8, 8)) for model in (once, twice))
    )


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [
        ("repvgg", 4),
        ("birepvgg", 4),
        ("repmaf-v2", 7),
        ("dbb", 4),
        ("acnet", 4),
        ("reptree", 4),
        ("reptree-conv-qa", 4),
        ("repmss", 7),
    ],
)
def test_fuse_leaves_one_conv_per_unit(name, expected_count):
    assert repmaf.fuse(build_tiny_network(name))[1].convolutions_after == expected_count
