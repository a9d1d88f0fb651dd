"""The state of a training run. The field names are stored in `last.pth`."""

from typing import Any

from pydantic import model_validator

from repmaf.training.recipe import Recipe
from repmaf.utils.records import Record


class Epoch(Record):
    """The metrics of the steps between two validations: one epoch, or several short ones."""

    epoch: float
    images: int
    loss: float
    learning_rate: float
    val_top1: float | None
    val_images: int
    seconds: float  # Since the start of training.


class Scores(Record):
    """A top-1 accuracy in percent, and the number of images that it was measured on."""

    top1: float
    images: int


class RunState(Record):
    """The state required to resume a run, excluding the training step's and the data loader's."""

    recipe: Recipe
    asked: Recipe | None = None  # The recipe before the initial checkpoint overrode any key.
    written: Recipe = Recipe()  # The last `recipe` argument, before any option overrode a key.
    data: str  # The dataset's fingerprint.
    # Set at the start, so that resuming on other hardware doesn't change the schedule.
    progressive_resizing: bool
    has_optimizer_state: bool = True
    step: int = 0
    done: float = 0  # The completed fraction of the schedule.
    seconds: float = 0
    # `loss_sum` and `images` are the totals since the last validation.
    loss_sum: float = 0
    images: int = 0
    history: tuple[Epoch, ...] = ()
    test: Scores | None = None  # Set when the run finishes.

    @model_validator(mode="before")
    @classmethod
    def _migrate_growth_keys(cls, fields: Any) -> Any:
        """Migrate the `grows` and `grown` keys of a stored run.

        A run with `grows` and without `grown` has the full network's weights, but the optimizer
        state of a smaller network.
        """
        if not isinstance(fields, dict) or "grows" not in fields:
            return fields
        fields = dict(fields)
        grows, grown = fields.pop("grows"), fields.pop("grown", False)
        return fields | {"progressive_resizing": grows, "has_optimizer_state": grown or not grows}

    @property
    def best(self) -> Epoch:
        """The epoch with the highest validation top-1. Ties, or no validation, select the last."""
        return max(reversed(self.history), key=lambda epoch: epoch.val_top1 or 0)
