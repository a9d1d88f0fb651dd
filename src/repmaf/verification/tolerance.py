"""The tolerance of a parity check: a multiple of the model's own rounding error, within limits."""

import math
import platform
from dataclasses import dataclass

from repmaf.errors import InputError
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.reference import Reference
from repmaf.manifest.schema import Manifest
from repmaf.types import RunPrecision


@dataclass(frozen=True)
class Tolerance:
    """The maximum relative error of a parity check, and a description of its origin."""

    value: float
    origin: str
    is_override: bool = False


@dataclass(frozen=True)
class ToleranceRule:
    """A tolerance of `factor` times a rounding error, clamped between `floor` and `cap`."""

    factor: float
    floor: float
    cap: float

    def compute_tolerance(self, rounding_error: float, floor: float = 0) -> float:
        """Return the tolerance for `rounding_error`, rounded to two significant digits."""
        tolerance = min(max(self.factor * rounding_error, self.floor, floor), self.cap)
        return float(f"{tolerance:.2g}")


TOLERANCE_RULES: dict[RunPrecision, ToleranceRule] = {
    # Winograd's transforms have up to 20 times the error of PyTorch's direct convolution.
    "fp32": ToleranceRule(factor=32, floor=1e-5, cap=5e-3),
    "fp16": ToleranceRule(factor=3, floor=4e-3, cap=1e-1),
    # Applied to the FP16 rounding error. BF16 has three fewer mantissa bits.
    "bf16": ToleranceRule(factor=24, floor=3.2e-2, cap=2e-1),
    # Applied to the error between two quantizations whose ranges differ by 1%.
    "int8": ToleranceRule(factor=3, floor=2e-2, cap=4e-1),
}
# Applied to the simulated error of FP16 accumulation, which is an estimate.
_ACCUMULATION_RULE = ToleranceRule(factor=3, floor=2e-2, cap=4e-1)
# Applied to the FP16 rounding error, on hardware that may also accumulate in FP16.
_NATIVE_FP16_RULE = ToleranceRule(factor=10, floor=2e-2, cap=4e-1)
# For a reference of manifest format 1, which has no rounding errors.
_FIXED_TOLERANCES: dict[RunPrecision, float] = {"fp32": 1e-5, "fp16": 2e-2, "bf16": 8e-2}
# Runtimes sum a normalization layer's statistics sequentially, so the error grows with input size.
_REDUCTION_ERROR_PER_VALUE = 2.0**-33
# An all-zero output has an error of 1. Manifest format 1 stored INT8 tolerances with no cap.
MAX_TOLERANCE = 0.95
# Multiplies the tolerance on real images: the checkpoint also runs in float32 there, and the error
# is the maximum over thousands of images.
IMAGE_TOLERANCE_FACTOR = 5
REPLAY_TOLERANCE = Tolerance(1e-5, "this runtime and CPU made the stored outputs")


def has_fp16_arithmetic(device: str) -> bool:
    """Return whether a session's `device` may compute in FP16. An x86 CPU converts to FP32."""
    return not (device.startswith("CPU") and platform.machine() in ("x86_64", "AMD64"))


def derive_tolerance(
    reference: Reference, input_spec: InputSpec, precision: RunPrecision, device: str
) -> Tolerance:
    """Return the tolerance of a float model whose expected outputs are `reference`."""
    if reference.rounding is None:
        return Tolerance(_FIXED_TOLERANCES[precision], "fixed in manifest format 1")
    if precision == "fp32":
        if input_spec.dynamic_size:
            input_spec = input_spec.replace_size(max(input_spec.sizes, key=math.prod))
        image_shape = (3, *input_spec.preprocessing.size)
        shapes = [tensor.shape for tensor in input_spec.tensors] or [image_shape]
        reduction_error = _REDUCTION_ERROR_PER_VALUE * max(map(math.prod, shapes))
        error = reference.rounding.fp32
        value = TOLERANCE_RULES["fp32"].compute_tolerance(error, floor=reduction_error)
    else:
        error = reference.rounding.fp16
        is_native = precision == "fp16" and has_fp16_arithmetic(device)
        rule = _NATIVE_FP16_RULE if is_native else TOLERANCE_RULES[precision]
        value = rule.compute_tolerance(error)
    return Tolerance(value, f"from the model's own rounding error of {error:.1e}")


def get_stored_tolerance(manifest: Manifest) -> Tolerance | None:
    """Return the tolerance that `manifest` sets, or None where it is derived from the reference."""
    if manifest.tolerance is not None:
        return Tolerance(manifest.tolerance, "set by --tolerance at export", is_override=True)
    if manifest.quantization:
        value = min(manifest.quantization.tolerance, MAX_TOLERANCE)
        return Tolerance(value, "from the model's own INT8 rounding error")
    if manifest.accumulates_in_fp16:
        value = _ACCUMULATION_RULE.compute_tolerance(manifest.fp16_error or 0)
        return Tolerance(value, "from the simulated error of FP16 accumulation on Arm")
    return None


def create_tolerance_override(value: float | None) -> Tolerance | None:
    """Return the tolerance that --tolerance sets, or raise InputError if it is out of range."""
    if value is None:
        return None
    if not 0 < value <= MAX_TOLERANCE:
        raise InputError(
            f"--tolerance is a relative error and must be above 0 and at most {MAX_TOLERANCE}, "
            f"but is {value}."
        )
    return Tolerance(value, "set by --tolerance", is_override=True)
