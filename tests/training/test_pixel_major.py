import copy
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import repmaf
from repmaf.training import winograd
from repmaf.training.hardware import select_training_dtype
from repmaf.training.pixel_major import PixelMajorMode
from support import generate_noise, randomize_batch_norms


def make_float64_leaf(*shape, seed=0):
    return torch.from_numpy(generate_noise(*shape, seed=seed)).double().requires_grad_()


@settings(max_examples=30)
@given(batch_size=st.integers(1, 3), height=st.integers(1, 14), width=st.integers(1, 14))
def test_winograd_matches_conv2d_outputs_and_gradients(batch_size, height, width):
    x, weight = (
        make_float64_leaf(batch_size, 3, height, width),
        make_float64_leaf(5, 3, 3, 3, seed=1),
    )
    output_gradient = make_float64_leaf(batch_size, 5, height, width, seed=2)
    actual, expected = (
        (y, *torch.autograd.grad(y, (x, weight), output_gradient))
        for y in (winograd.convolve_3x3(x, weight), functional.conv2d(x, weight, padding=1))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def test_winograd_input_gradient_keeps_channels_last_layout():
    inputs = make_float64_leaf(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    (gradient,) = torch.autograd.grad(
        winograd.convolve_3x3(inputs, make_float64_leaf(5, 3, 3, 3)).sum(), inputs
    )
    assert gradient.stride() == inputs.stride()


@pytest.mark.parametrize(
    "name", ["repmaf-v2", "repvgg-se", "dbb", "acnet", "reptree-conv", "repmss-qa"]
)
def test_pixel_major_mode_preserves_gradients_and_buffers(name, monkeypatch):
    model = repmaf.build_model(name, widths=(32, 40), depths=(1, 2))
    reference = randomize_batch_norms(model).double().train()
    reference.head.dropout.p = 0
    pixel_major = copy.deepcopy(reference)
    x = make_float64_leaf(3, 3, 22, 14)
    convolve_spy = Mock(wraps=winograd.convolve_3x3)
    monkeypatch.setattr(winograd, "convolve_3x3", convolve_spy)
    with PixelMajorMode():
        logits = pixel_major(x)
    for result in (logits, reference(x)):
        result.square().sum().backward()
    assert convolve_spy.call_count >= 3
    torch.testing.assert_close(
        pixel_major.state_dict(), reference.state_dict(), rtol=1e-9, atol=1e-9
    )
    gradients = (
        [weight.grad for weight in network.parameters()] for network in (pixel_major, reference)
    )
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_training_dtype_is_bf16_only_with_cpu_support(has_bf16, dtype, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": has_bf16})
    assert select_training_dtype(torch.device("cpu")) == dtype
    assert select_training_dtype(torch.device("cpu"), mixed_precision=False) == torch.float32
