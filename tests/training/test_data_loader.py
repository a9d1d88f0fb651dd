from itertools import islice

import numpy as np
import pytest
import torch

from repmaf.data.preprocessing import Preprocessing
from repmaf.training.augmentation import distort_copies
from repmaf.training.data_loader import TrainDataLoader, normalize_pixels
from repmaf.training.distributed import DistributedContext
from repmaf.training.examples import Examples
from repmaf.training.recipe import BUILT_IN_RECIPES, Recipe
from support import PREPROCESSING, generate_color_images


def make_indexed_examples(count):
    """Return black images with one white pixel, whose targets are their indices."""
    pixels = torch.zeros((count, 32, 32, 3), dtype=torch.uint8)
    pixels[:, 10, 5] = 255
    return Examples(pixels, Preprocessing(size=(32, 32)), np.arange(count), np.arange(count))


def collect_targets(data_loader, step_count):
    return torch.cat([targets for _, targets in islice(data_loader, step_count)]).tolist()


@pytest.mark.parametrize("flip", [True, False])
def test_paper_augmentation_shifts_up_to_4_pixels_and_flips_if_enabled(flip):
    pixels, _ = next(
        iter(
            TrainDataLoader(
                make_indexed_examples(500),
                BUILT_IN_RECIPES["paper"].copy_with(batch=500, flip=flip),
            )
        )
    )
    _, rows, columns = pixels.numpy()[..., 0].nonzero()
    assert set(rows) == set(range(6, 15))
    assert set(columns) == {*range(1, 10), *(range(22, 31) if flip else ())}


def test_fast_augmentation_pads_by_reflection_and_erases_quarter_side_patch():
    examples = make_indexed_examples(50)
    examples.store[:] = 7
    pixels, _ = next(iter(TrainDataLoader(examples, Recipe(batch=50))))
    assert set(pixels.unique().tolist()) == {7, 128}
    assert set((pixels[..., 0] == 128).sum((1, 2)).tolist()) == {64}


def test_data_loader_shards_cover_each_image_once():
    contexts = [DistributedContext(torch.device("cpu"), rank, 2) for rank in (0, 1)]
    shards = [
        collect_targets(TrainDataLoader(make_indexed_examples(40), Recipe(batch=8), context), 5)
        for context in contexts
    ]
    assert sorted(shards[0] + shards[1]) == list(range(40))


def test_data_loader_skips_only_low_loss_images():
    data_loader = TrainDataLoader(make_indexed_examples(200), Recipe(batch=2, skip_easy=0.999))
    for _, indices in islice(data_loader, 100):
        data_loader.record_losses(indices.numpy())
    assert set(collect_targets(data_loader, 40)) <= set(range(119, 200))


def test_super_augmentation_yields_five_copies():
    data_loader = TrainDataLoader(
        make_indexed_examples(8), Recipe(batch=4, super_augmentation=True)
    )
    assert sorted(collect_targets(data_loader, data_loader.steps_per_epoch)) == sorted(
        [*range(8)] * 5
    )


@pytest.mark.parametrize("copy_index", [1, 2, 3, 4])
def test_distort_copies_varies_per_image_and_preserves_class(copy_index):
    rng = np.random.default_rng(0)
    pixels = torch.from_numpy(generate_color_images(rng, [1], (24, 20))).expand(8, -1, -1, -1)
    distorted = distort_copies(pixels, np.full(8, copy_index), rng)
    assert len(distorted.unique(dim=0)) > 5
    assert (distorted.float().mean((1, 2)).argmax(1) == 1).all()


def test_normalize_pixels_matches_inference_preprocessing():
    pixels = generate_color_images(np.random.default_rng(0), [0, 1], (24, 20))
    actual = normalize_pixels(torch.from_numpy(pixels), PREPROCESSING)
    np.testing.assert_allclose(actual, PREPROCESSING.normalize_pixels(pixels), atol=1e-6)
