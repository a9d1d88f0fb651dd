"""Reversing the near-ties in the PyTorch functions that a session calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from repmaf.backends.session import Session
from repmaf.manifest.reference import Floats
from repmaf.manifest.tensors import Tensors, TensorSpec
from repmaf.verification.margins import MIN_GAP, Reversal, measure_margins
from repmaf.verification.sketching import Arrays

_IOU_ROUNDING_ERROR = 1e-3  # Of float32 boxes that are shifted by their class.

_REDUCTIONS = {"argmax": True, "max": True, "argmin": False, "min": False}  # Is it the largest?
_SORTS = ("topk", "sort", "argsort")
_COMPARISONS = ("gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__")
_ROUNDINGS = ("round", "floor", "ceil", "trunc", "to", "type", "byte", "int", "long")


def compute_margins(
    session: Session,
    samples: Sequence[Tensors],
    specs: Sequence[TensorSpec],
    periods: Sequence[int],
) -> tuple[Floats | None, bool]:
    """Return the result of `measure_margins` for a `session` that runs PyTorch functions."""
    has_integers = any(spec.dtype != "float32" for spec in specs)

    def reverse_ties(sample: Tensors, gap: float, sign: int) -> Reversal:
        mode = _TieReversal(gap, sign, has_integers)
        return mode.run_model(session, sample), mode.kinds

    return measure_margins(session, reverse_ties, samples, specs, periods)


class _TieReversal(TorchFunctionMode):
    """A mode that reverses each decision whose scores differ by under `gap` times the largest.

    `sign` selects the direction where there are two. Comparisons and rounding are reversed only if
    `includes_thresholds` is set, since continuous functions use them too.
    """

    def __init__(self, gap: float, sign: int, includes_thresholds: bool) -> None:
        super().__init__()
        self.gap = gap
        self.sign = sign
        self.kinds: set[str] = set()  # Of the decisions that the model made.
        self._includes_thresholds = includes_thresholds

    def run_model(self, session: Session, sample: Tensors) -> Arrays:
        """Return the outputs of `session` on `sample` in this mode."""
        with self:
            return list(session.run(sample).values())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        x = args[0] if args else None
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.numel() > 1):
            return result
        name = getattr(func, "__name__", "")
        if name.startswith("nms_mask"):
            self.kinds.add("nms")
            return self._reverse_nms(func, *args)
        if name in _REDUCTIONS and (name.startswith("arg") or isinstance(result, tuple)):
            self.kinds.add("reduction")
            dim = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
            return self._replace_indices(result, x, dim, _REDUCTIONS[name], sign=1)
        if name in _SORTS:
            self.kinds.add("sort")
            options = dict(zip(("dim", "order"), args[1 + (name == "topk") :], strict=False))
            options |= kwargs
            is_descending = options.get("largest", options.get("descending", options.get("order")))
            is_descending = name == "topk" if is_descending is None else is_descending
            return self._replace_indices(
                result, x, options.get("dim", -1), is_descending, self.sign
            )
        if self._includes_thresholds and name in _COMPARISONS:
            self.kinds.add("comparison")
            return func(x + self.sign * self._get_distance(x, self.gap), *args[1:], **kwargs)
        is_float_cast = name in ("to", "type") and (
            not isinstance(result, Tensor) or result.is_floating_point()
        )
        if self._includes_thresholds and name in _ROUNDINGS and not is_float_cast:
            # A larger gap would reverse every value. Those errors are measured as numbers instead.
            self.kinds.add("rounding")
            shift = self.sign * self._get_distance(x, MIN_GAP)
            is_integer = x == x.round()
            return func(torch.where(is_integer, x, x + shift), *args[1:], **kwargs)
        return result

    @staticmethod
    def _get_distance(scores: Tensor, gap: float) -> float:
        return gap * float(scores.nan_to_num(0, 0, 0).abs().max())

    def _replace_indices(
        self, result: Any, scores: Tensor, dim: int | None, is_descending: bool, sign: int
    ) -> Any:
        """Replace each index in `result` whose score is tied with that of the adjacent rank.

        The substitute is a distant element, since tied neighbors often have equal data as well.
        """
        indices = result[1] if isinstance(result, tuple) else result
        if dim is None:
            scores, dim = scores.flatten(), 0
        length = scores.shape[dim]
        count = indices.numel() // (scores.numel() // length)
        values = scores.topk(min(count + 1, length), dim, largest=is_descending).values
        ranks = torch.arange(count, device=scores.device) + sign
        has_neighbor = (ranks >= 0) & (ranks < length)
        neighbors = values.index_select(dim, ranks.clamp(0, values.shape[dim] - 1))
        gaps = (values.narrow(dim, 0, count) - neighbors).abs().movedim(dim, -1)
        is_tied = ((gaps <= self._get_distance(scores, self.gap)) & has_neighbor).movedim(-1, dim)
        substitutes = (indices + max(length * 5 // 13, 1)) % length
        indices = torch.where(is_tied.reshape(indices.shape), substitutes, indices)
        return type(result)((result[0], indices)) if isinstance(result, tuple) else indices

    def _reverse_nms(
        self, func: Callable[..., Any], boxes: Tensor, scores: Tensor, count: int, threshold: float
    ) -> Any:
        """Shift the IoU threshold, and reverse the order of the scores within each bucket.

        Any two scores within the gap share a bucket for one of the two signs.
        """
        width = max(2 * self._get_distance(scores, self.gap), torch.finfo(scores.dtype).tiny)
        offset = width / 2 * (self.sign > 0)
        centers = ((scores + offset) / width).floor().add(0.5) * width - offset
        threshold += self.sign * (self.gap + _IOU_ROUNDING_ERROR)
        return func(boxes, 2 * centers - scores, count, threshold)
