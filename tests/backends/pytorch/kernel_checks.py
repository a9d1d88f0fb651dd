"""Kernel checks that run as a script, since Triton selects its interpreter on import."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from repmaf.backends.pytorch import maf_kernels, operators, stem_kernel

# Batch, channels, height, width and squeeze width. Even, odd, one pixel, several blocks, and
# more blocks of cells than there are splits.
MAF_SHAPES = [
    (2, 8, 4, 4, 2),
    (3, 5, 7, 3, 1),
    (2, 1, 1, 1, 1),
    (2, 70, 19, 22, 6),
    (2, 3, 67, 70, 4),
]
# Batch, channels, height, width, stride and pool.
STEM_SHAPES = [(2, 8, 8, 8, 1, 2), (2, 70, 19, 23, 1, 2), (3, 5, 21, 18, 2, 4), (2, 1, 2, 2, 1, 2)]


def make_maf_operands(batch, channels, height, width, squeeze_width):
    fine = torch.randn(batch, channels, height, width) + torch.randn(batch, channels, 1, 1)
    coarse = torch.randn(batch, channels, -(-height // 2), -(-width // 2)) + 1
    squeeze, select = torch.randn(2, squeeze_width, 2 * channels) / channels**0.5
    biases, select_bias = torch.randn(2, 2 * channels)
    return [fine, coarse, biases, squeeze, torch.rand(squeeze_width), select, select_bias], ()


def make_stem_operands(batch, channels, height, width, *sizes):
    images = torch.randn(batch, 3, height, width)
    return [images, torch.randn(channels, 75) / 9, torch.randn(channels)], sizes


def compare_kernels(device):
    torch.manual_seed(0)
    cases = [
        (maf_kernels.launch_kernels, operators.maf_select, *make_maf_operands(*shape))
        for shape in MAF_SHAPES
    ]
    cases += [
        (stem_kernel.launch_kernel, operators.stem, *make_stem_operands(*shape))
        for shape in STEM_SHAPES
    ]
    for launch, operator, operands, sizes in cases:
        operands[0][0, 0, 0, 0] = torch.nan  # It must reach the first image's outputs alone.
        for dtype, tolerance in ((torch.float32, 1e-5), (torch.float16, 5e-3)):
            torch.testing.assert_close(
                launch(*(x.to(device, dtype) for x in operands), *sizes),
                operator(*(x.to(dtype).float() for x in operands), *sizes),
                rtol=0,
                atol=tolerance,
                equal_nan=True,
                check_device=False,
                check_dtype=False,
            )


def compile_kernels(capability):
    sizes = {"stride": 1, "pool": 2, "splits": 2, "height": 16, "width": 15}
    for kernel in (maf_kernels.squeeze_kernel, maf_kernels.select_kernel, stem_kernel.stem_kernel):
        constants = {x.name: sizes.get(x.name, 32) for x in kernel.params if x.is_constexpr}
        for pointer in ("*fp16", "*fp32"):
            types = dict.fromkeys(constants, "constexpr") | {"partials": "*fp32", "images": "*fp32"}
            signature = {name: types.get(name, pointer) for name in kernel.arg_names}
            source = triton.compiler.ASTSource(kernel, signature, constants)
            compiled = triton.compile(source, target=GPUTarget("cuda", int(capability), 32))
            assert f".target sm_{capability}" in compiled.asm["ptx"]
            assert "tf32" not in compiled.asm["ptx"]
            assert compiled.asm["cubin"].startswith(b"\x7fELF")


if __name__ == "__main__":
    {"compare": compare_kernels, "compile": compile_kernels}[sys.argv[1]](sys.argv[2])
