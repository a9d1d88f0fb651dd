"""The constraints that an INT8 model must satisfy, and the form for this CPU."""

from dataclasses import dataclass, field

from repmaf.backends.registry import GRAPH_BACKEND
from repmaf.backends.spec import Int8Scheme, RuntimeSpec
from repmaf.timing.machine import is_x86_without_vnni
from repmaf.types import IntegerForm, Target


@dataclass(frozen=True)
class QuantizationConfig:
    """The format's scheme, and the values of --full-integer and --target."""

    scheme: Int8Scheme = field(default=GRAPH_BACKEND.int8)
    full_integer: bool = False
    target: Target | None = None

    @property
    def has_reduced_weights(self) -> bool:
        """Whether the weights must not saturate the 16-bit sums of an x86 CPU without VNNI."""
        return self.scheme.saturates_on_x86 and self.target in (None, "x86")


def select_local_form() -> IntegerForm:
    """Return the form that is fastest on ONNX Runtime on this CPU.

    With VNNI, multiplications are so fast that row pairing yields no speedup.
    """
    return "paired" if is_x86_without_vnni() else "broadcast"


def select_runtime_form(runtime: RuntimeSpec) -> IntegerForm | None:
    """Return the form that is fastest on `runtime` on this CPU, or None for the default one."""
    return select_local_form() if runtime.has_int8_forms else None
