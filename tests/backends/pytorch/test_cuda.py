"""The tuned CUDA path. Only one test needs a GPU."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import repmaf
from repmaf.backends.pytorch.cuda_session import disable_tf32
from repmaf.backends.pytorch.operators import HAS_TRITON, maf_select, stem
from repmaf.backends.pytorch.tuned_network import TunedNetwork
from repmaf.backends.runtimes import explain_unavailability
from support import (
    NO_FOOTPRINT,
    build_tiny_network,
    compute_logits,
    generate_noise,
    run_python,
    skip_test_unless_ci,
)


def check_kernel(*arguments, **environment):
    if not HAS_TRITON:
        (skip_test_unless_ci if sys.platform == "linux" else pytest.skip)("Triton is not installed")
    script = Path(__file__).with_name("kernel_checks.py")
    process = run_python(script, *arguments, env=os.environ | environment)
    assert process.returncode == 0, process.stderr


def test_kernels_match_pytorch_in_triton_interpreter():
    check_kernel("compare", "cpu", TRITON_INTERPRET="1")


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile(capability, tmp_path):
    check_kernel("compile", capability, TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_kernels_match_pytorch_on_gpu():
    check_kernel("compare", "cuda")


@pytest.mark.parametrize(
    ("operator", "shapes", "sizes"),
    [
        (maf_select, [(2, 4, 5, 3), (2, 4, 3, 2), (8,), (3, 8), (3,), (3, 8), (8,)], []),
        (stem, [(2, 3, 9, 12), (4, 75), (4,)], [2, 2]),
    ],
)
def test_custom_operator_passes_opcheck(operator, shapes, sizes):
    operands = [torch.from_numpy(generate_noise(*shape)) for shape in shapes]
    assert set(torch.library.opcheck(operator, operands + sizes).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "name",
    [
        "repmaf-v1",
        "repmaf-v2",
        "repmaf-v2-16-16",
        "birepvgg-se-16-8",
        "strided:repmaf-v2",
        "repvgg",
        "vgg-se",
    ],
)
@pytest.mark.parametrize("size", [(16, 16), (23, 14)])
def test_tuned_network_matches_original(name, size):
    model, batch = build_tiny_network(name).double(), generate_noise(3, 3, *size)
    np.testing.assert_allclose(
        compute_logits(TunedNetwork(model), batch), compute_logits(model, batch), atol=1e-12
    )


@pytest.mark.parametrize("initial_precision", ["tf32", "none"])
def test_disable_tf32_restores_previous_settings(initial_precision):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    matmul.fp32_precision = initial_precision
    with disable_tf32():
        assert (cudnn.conv.fp32_precision, matmul.fp32_precision) == ("ieee", "ieee")
        assert (cudnn.allow_tf32, matmul.allow_tf32) == (False, False)
    assert (cudnn.allow_tf32, matmul.fp32_precision) == (True, initial_precision)


class CudaToCpuMode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        def redirect_device(value):
            return (
                "cpu" if isinstance(value, str | torch.device) and str(value) == "cuda" else value
            )

        options = {
            key: redirect_device(value)
            for key, value in (options or {}).items()
            if key != "pin_memory"
        }
        return function(*map(redirect_device, arguments), **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the contract suite runs on the GPU")
def test_bench_compare_lists_paper_columns_and_baselines(checkpoint, monkeypatch):
    """Run the CUDA session on the CPU, with CUDA graphs mocked."""
    for target, mock in {
        "torch.backends.cuda.is_built": lambda: True,
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.get_device_name": lambda: "Fake",
        "torch.cuda.synchronize": lambda: None,
        "torch.compile": lambda model, **options: model,
        "torch.compiler.reset": lambda: None,
        "repmaf.backends.pytorch.cuda_session.capture_cuda_graph": lambda compute: compute,
        "repmaf.benchmarking.runner.measure_footprint": lambda job: NO_FOOTPRINT,
    }.items():
        monkeypatch.setattr(target, mock)
    with CudaToCpuMode():
        rows = repmaf.bench(
            checkpoint, runtime="cuda", compare=True, batch=2, seconds=0.01
        ).measurements
    assert [(row.name, row.parity.precision, bool(row.speedup)) for row in rows] == 2 * [
        ("training form", "fp32", False),
        ("fused", "fp32", False),
        ("tuned", "fp16", True),
        ("torch.compile", "fp16", True),
        ("stock", "fp16", False),
    ]
    assert list(rows[2].peer_speedups) == ["torch.compile"]
    assert {row.parity.reference for row in rows} == {"the unfused checkpoint in FP32 on Fake"}


@pytest.mark.parametrize("runtime", ["cuda", "trt", "ort-cuda", "coreml"])
def test_unavailable_runtime_exits_3_without_output(cli, runtime):
    if not explain_unavailability(runtime):
        pytest.skip(f"{runtime} runs here")
    result = cli("bench", "--runtime", runtime)
    assert (result.code, result.out) == (3, "")
    assert f"The {runtime} runtime is unavailable on this machine" in result.err
