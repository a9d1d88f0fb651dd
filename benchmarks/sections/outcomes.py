"""The outcome of an export, from a comparison with PyTorch that doesn't use repmaf's own check."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import repmaf
from repmaf.backends.registry import BACKENDS
from repmaf.backends.runtimes import get_default_runtime, open_session
from repmaf.backends.session import SessionOptions

# "built" means that the artifact was written, but this machine can't run it.
Status = Literal["right", "built", "wrong", "rejected", "failed parity", "traceback", "crash"]
_FALLBACK_NOTE = "Converted from the PyTorch module"


@dataclass(frozen=True)
class Outcome:
    """The status of one conversion, with its relative error or the message of its exception."""

    status: Status
    error: float | None = None
    message: str = ""
    used_fallback: bool = False  # The graph failed, and the PyTorch module was converted instead.

    @property
    def succeeded(self) -> bool:
        return self.status in ("right", "built")


@torch.no_grad()
def compute_expected_outputs(module: nn.Module, batch: Tensor) -> list[NDArray[Any]]:
    """Return the tensors that `module` returns for `batch`, flattened in order."""
    return [x.numpy() for x in pytree.tree_leaves(module(batch.clone()))]


def compute_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the largest absolute error over the peak of `expected`, or inf for another shape."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return np.inf
    expected = expected.astype(np.float64)
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def compare_outputs(
    actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]], tolerance: float
) -> Outcome:
    """Return "right" if each of `actual` is within `tolerance` of its `expected` output."""
    if len(actual) != len(expected):
        return Outcome("wrong", np.inf, f"{len(actual)} outputs, but {len(expected)} are expected")
    errors = list(map(compute_error, actual, expected))
    if indices := [index for index, error in enumerate(errors) if not error <= tolerance]:
        return Outcome("wrong", max(errors), f"the outputs at {indices} differ")
    return Outcome("right", max(errors))


def check_export(
    source: nn.Module | Path,
    path: Path,
    format: str,
    batch: Tensor,
    expected: Sequence[NDArray[Any]],
    tolerance: float,
    **options: Any,
) -> Outcome:
    """Export `source` to `format` in FP32, and compare its outputs on `batch` with `expected`.

    The artifact is `path` with the format's suffix. `options` are passed to `repmaf.export`.
    """
    path = path.with_suffix(BACKENDS[format].suffixes[0])
    try:
        report = repmaf.export(
            source, path, format=format, precision="fp32", input="tensor", threads=1, **options
        )
        if report.evidence == "built, not run":
            return Outcome("built")
        with open_session(get_default_runtime(format), path, SessionOptions(threads=1)) as session:
            actual = list(session.run({"input": batch.numpy()}).values())
    except repmaf.InputError as error:
        return Outcome("rejected", message=str(error))
    except repmaf.ParityError as error:
        return Outcome("failed parity", message=str(error))
    except repmaf.RuntimeUnavailableError:
        raise  # This describes the machine, and not the model.
    except Exception:
        return Outcome("traceback", message=traceback.format_exc())
    used_fallback = any(note.startswith(_FALLBACK_NOTE) for note in report.notes)
    return replace(compare_outputs(actual, expected, tolerance), used_fallback=used_fallback)
