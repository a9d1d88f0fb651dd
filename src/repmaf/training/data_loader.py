"""A resumable stream of augmented batches, in seeded passes over the training set."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from repmaf.data.holdout import Int64Array
from repmaf.data.preprocessing import Preprocessing, choose_batch_size
from repmaf.errors import InputError
from repmaf.training.augmentation import (
    SUPER_AUGMENTATION_COPIES,
    distort_copies,
    erase_patches,
    shift_and_flip_images,
)
from repmaf.training.distributed import SINGLE_CPU_PROCESS, DistributedContext
from repmaf.training.examples import Examples
from repmaf.training.recipe import Recipe

_MIN_DEFAULT_BATCH_SIZE = 16
_MAX_DEFAULT_BATCH_SIZE = 128  # Per process.
_TARGET_STEPS_PER_EPOCH = 16
_EASY_LOSS_QUANTILE = 0.6  # A pass may skip the samples whose last loss is below this quantile.


class TrainDataLoader:
    """An infinite iterable of this process's shard of each batch, as uint8 pixels and targets.

    A sample is an image or, with super augmentation, one of its copies. `batch_size` is the total
    over all processes.
    """

    def __init__(
        self, examples: Examples, recipe: Recipe, context: DistributedContext = SINGLE_CPU_PROCESS
    ) -> None:
        self.examples = examples
        self.recipe = recipe
        self._context = context
        copy_count = SUPER_AUGMENTATION_COPIES if recipe.super_augmentation else 1
        sample_count = len(examples) * copy_count
        self.batch_size = _resolve_batch_size(recipe.batch, sample_count, context.world_size)
        self.steps_per_epoch = sample_count // self.batch_size
        self._losses = np.full(sample_count, np.inf, np.float32)
        self._flip_parities = np.random.default_rng(recipe.seed).integers(2, size=len(examples))
        self._pass_count = 0
        # Sample indices: one row for each remaining batch of this pass, and the current batch.
        self._pending_batches: Int64Array = np.empty((0, self.batch_size), np.int64)
        self._current_batch = self._pending_batches.ravel()

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            if not len(self._pending_batches):
                self._start_pass()
            image_batches = self._pending_batches[:, self._context.shard] % len(self.examples)
            for indices, pixels in self.examples.load_batches(image_batches):
                self._current_batch = self._pending_batches[0]
                self._pending_batches = self._pending_batches[1:]
                augmented = self._augment_batch(pixels.to(self._context.device), indices)
                targets = torch.from_numpy(self.examples.targets[indices])
                yield augmented, targets.to(augmented.device)

    def record_losses(self, losses: NDArray[np.float32]) -> None:
        """Store the per-sample `losses` of the current batch, gathered from all processes."""
        self._losses[self._current_batch] = losses

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the stream, and the last loss of each sample."""
        return {
            "passes": self._pass_count,
            "losses": torch.tensor(self._losses),
            "waiting": torch.tensor(self._pending_batches),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, which may have been saved with another batch size."""
        self._pass_count = state["passes"]
        self._losses = state["losses"].numpy()
        self._pending_batches = self._split_into_batches(state["waiting"].numpy().ravel())

    def _start_pass(self) -> None:
        """Shuffle the samples, and drop low-loss ones with the probability `recipe.skip_easy`."""
        self._pass_count += 1
        rng = np.random.default_rng([self.recipe.seed, self._pass_count])
        order = rng.permutation(len(self._losses))
        threshold = np.quantile(self._losses, _EASY_LOSS_QUANTILE, method="lower")
        is_easy = self._losses[order] < threshold
        selected = order[~is_easy | (rng.random(len(order)) >= self.recipe.skip_easy)]
        if len(selected) < self.batch_size:
            selected = order
        self._pending_batches = self._split_into_batches(selected)

    def _split_into_batches(self, indices: Int64Array) -> Int64Array:
        """Reshape `indices` to one row per batch, dropping an incomplete last batch."""
        batch_count = len(indices) // self.batch_size
        return indices[: batch_count * self.batch_size].reshape(-1, self.batch_size)

    def _augment_batch(self, pixels: Tensor, indices: Int64Array) -> Tensor:
        recipe = self.recipe
        position = self._pass_count, len(self._pending_batches), self._context.rank
        rng = np.random.default_rng([recipe.seed, *position, 1])
        # Alternating flips cover both orientations of an image in fewer passes than random flips.
        parity = (
            self._pass_count % 2 if recipe.alternate_flips else rng.integers(2, size=len(pixels))
        )
        flip_mask = recipe.flip & (self._flip_parities[indices] == parity)
        augmented = shift_and_flip_images(pixels, recipe.shift, recipe.reflect, flip_mask, rng)
        copy_indices = self._current_batch[self._context.shard] // len(self.examples)
        if copy_indices.any():
            mask = torch.from_numpy(copy_indices > 0)
            augmented[mask] = distort_copies(pixels[mask], copy_indices[copy_indices > 0], rng)
        return erase_patches(augmented, recipe.erase, rng) if recipe.erase else augmented


def _resolve_batch_size(requested: int | None, sample_count: int, world_size: int) -> int:
    """Return `requested` or a default, as a multiple of `world_size` up to `sample_count`."""
    min_size = 2 * world_size  # BatchNorm requires two samples in each process.
    default = max(_MIN_DEFAULT_BATCH_SIZE, min_size, sample_count // _TARGET_STEPS_PER_EPOCH)
    default = min(default, _MAX_DEFAULT_BATCH_SIZE * world_size)
    batch_size = min(requested or default, sample_count)
    if world_size > 1 and batch_size < min_size:
        raise InputError(
            f"The batch size is {batch_size}, but {world_size} processes require at least "
            f"{min_size}. Increase --batch, or start fewer processes."
        )
    return batch_size // world_size * world_size


def normalize_pixels(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Convert uint8 NHWC `pixels` to normalized float32 NCHW, in channels-last memory format."""
    mean, std = (
        torch.tensor(values, device=pixels.device)
        for values in preprocessing.require_normalization()
    )
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)


@torch.no_grad()
def iterate_outputs(
    model: nn.Module, examples: Examples, preprocessing: Preprocessing, device: torch.device
) -> Iterator[Tensor]:
    """Yield the outputs of `model` for each batch of `examples`, without augmentation."""
    for pixels in examples.iterate_pixels(4 * choose_batch_size(preprocessing.size)):
        yield model(normalize_pixels(pixels.to(device), preprocessing))
