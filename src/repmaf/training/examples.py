"""Labeled images, stored in memory as uint8 pixels or streamed from their files."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from repmaf.data.holdout import Int64Array
from repmaf.data.images import load_images
from repmaf.data.preprocessing import Preprocessing

ImageStore = Tensor | Sequence[Path]  # uint8 NHWC pixels, or the files to decode them from.


@dataclass(frozen=True)
class Examples:
    """A subset of the rows of an image store, with a target for each."""

    store: ImageStore
    preprocessing: Preprocessing
    rows: Int64Array
    targets: Int64Array

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_streamed(self) -> bool:
        """Whether the images are decoded from their files on each access."""
        return not isinstance(self.store, Tensor)

    def select_subset(self, selection: NDArray[np.bool_] | slice) -> "Examples":
        """Return the examples that the mask or slice `selection` selects."""
        return replace(self, rows=self.rows[selection], targets=self.targets[selection])

    def load_pixels(self, indices: Int64Array) -> Tensor:
        """Return the uint8 NHWC pixels of the examples at `indices`."""
        rows = self.rows[indices]
        if isinstance(self.store, Tensor):
            return self.store[torch.from_numpy(rows)]
        return torch.from_numpy(load_images([self.store[row] for row in rows], self.preprocessing))

    def load_batches(self, batches: Iterable[Int64Array]) -> Iterator[tuple[Int64Array, Tensor]]:
        """Yield each index array in `batches` with its pixels, prefetching one batch of files."""
        if not self.is_streamed:
            yield from ((indices, self.load_pixels(indices)) for indices in batches)
            return
        with ThreadPoolExecutor(1) as executor:
            futures = ((indices, executor.submit(self.load_pixels, indices)) for indices in batches)
            pending = next(futures, None)
            while pending:
                indices, future = pending
                pending = next(futures, None)
                yield indices, future.result()

    def iterate_pixels(self, batch_size: int) -> Iterator[Tensor]:
        """Yield the pixels of all examples in order, in batches of up to `batch_size`."""
        starts = range(0, len(self), batch_size)
        batches = (np.arange(start, min(start + batch_size, len(self))) for start in starts)
        return (pixels for _, pixels in self.load_batches(batches))
