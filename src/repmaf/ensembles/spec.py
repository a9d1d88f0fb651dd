"""The specification of a vision transformer's path-ensemble form."""

from typing import Annotated

from pydantic import ConfigDict, Field, model_validator
from typing_extensions import Self

from repmaf.errors import InputError
from repmaf.models.external_spec import ExternalModelSpec
from repmaf.types import Deviation, Distilled
from repmaf.utils.records import Record
from repmaf.utils.text import format_truncated_list

EMBEDDING_PATH = "p0"
LossWeight = Annotated[float, Field(ge=0)]
_MIN_BLOCK_NUMBERS = {
    "prune": 0,
    "prune_attention": 1,
    "prune_ffn": 1,
    "exit": 1,
    "no_shortcuts": 0,
}


class EnsembleSpec(Record):
    """The options of a path ensemble (docs/ensemble.md). The defaults preserve the outputs."""

    model_config = ConfigDict(allow_inf_nan=False)

    split: bool = False
    prune: tuple[int, ...] = ()
    prune_attention: tuple[int, ...] = ()
    prune_ffn: tuple[int, ...] = ()
    scale: bool = False
    scale_from: Annotated[float, Field(gt=0)] | None = None
    deviation: Deviation = "synchronous"
    exit: Annotated[int, Field(ge=1)] | None = None
    kl: LossWeight = 0
    mse: LossWeight = 0
    gap: Annotated[int, Field(ge=1)] = 2
    distil: Distilled = "paths"
    no_shortcuts: Annotated[int, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _validate_option_combination(self) -> Self:
        if self.scale_from and not self.scale:
            raise ValueError("--scale-from requires --scale")
        if self.no_shortcuts and not self.is_plain_sum:
            raise ValueError(
                "--no-shortcuts requires the standard form, without pruning, --scale or "
                "--deviation asynchronous"
            )
        return self

    @property
    def is_split(self) -> bool:
        """Whether each block's attention and FFN are separate paths."""
        return self.split or bool(self.prune_attention or self.prune_ffn)

    @property
    def is_pruned(self) -> bool:
        return bool(self.prune or self.prune_attention or self.prune_ffn)

    @property
    def is_synchronous(self) -> bool:
        """Whether patch merging normalizes all paths by the residual stream's deviation."""
        return self.deviation == "synchronous"

    @property
    def is_plain_sum(self) -> bool:
        """Whether the sum of the paths equals the residual stream."""
        return self.is_synchronous and not (self.is_pruned or self.scale)

    @property
    def has_distillation(self) -> bool:
        return bool(self.kl or self.mse)

    def get_path_names(self, block: int) -> tuple[str, str]:
        """Return the names of the paths that contain the attention and the FFN of `block`."""
        if self.is_split:
            return f"attention{block}", f"ffn{block}"
        return f"p{block}", f"p{block}"

    def select_paths(self, depth: int) -> dict[str, int]:
        """Return the block number of each unpruned path of a model with `depth` blocks, in order.

        Raises:
            InputError: If a block number is out of range, or every block's path is pruned.
        """
        self._validate_block_numbers(depth)
        paths = {} if 0 in self.prune else {EMBEDDING_PATH: 0}
        for block in range(1, (self.exit or depth) + 1):
            attention_name, ffn_name = self.get_path_names(block)
            if block not in (*self.prune, *self.prune_attention):
                paths[attention_name] = block
            if block not in (*self.prune, *self.prune_ffn):
                paths[ffn_name] = block
        if not any(paths.values()):
            raise InputError(
                "This combination of --prune options prunes every path of every block. "
                "Keep at least one."
            )
        return paths

    def _validate_block_numbers(self, depth: int) -> None:
        for field, minimum in _MIN_BLOCK_NUMBERS.items():
            value = getattr(self, field)
            if value is None:
                continue
            numbers = value if isinstance(value, tuple) else (value,)
            if invalid := [number for number in numbers if not minimum <= number <= depth]:
                raise InputError(
                    f"--{field.replace('_', '-')} {format_truncated_list(invalid)} is out of "
                    f"range: the model has {depth} blocks, so the range is {minimum} to {depth}."
                )


class StoredExternalSpec(ExternalModelSpec):
    """An external model's spec as a checkpoint stores it: with its path-ensemble form, if any."""

    ensemble: EnsembleSpec | None = None
