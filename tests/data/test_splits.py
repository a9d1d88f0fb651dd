"""Disjoint training, validation and test sets."""

import shutil

import numpy as np
import pytest
from PIL import Image

import repmaf
from repmaf.data.preprocessing import Preprocessing
from repmaf.data.splits import Splits
from support import LABELS, write_color_dataset


def load_splits(root):
    return Splits(root, LABELS, Preprocessing(size=(12, 12)))


def collect_pixel_sets(splits):
    train_pixels = np.concatenate([images.pixels for images in splits.iterate_training_batches(7)])
    sets = train_pixels, splits.validation.pixels, splits.test.pixels
    return [{pixels.tobytes() for pixels in array} for array in sets]


@pytest.mark.parametrize(
    ("directory_names", "sizes", "held_out"),
    [
        (["train", "val", "test"], [24, 24, 24], True),
        (["Train", "test"], [24, 12, 12], True),
        (["train", "valid"], [24, 12, 12], True),
        (["val", "test"], [12, 12, 24], True),
        (["test"], [12, 6, 6], True),
        (["train"], [12, 6, 6], False),
        ([""], [12, 6, 6], False),
    ],
)
def test_splits_are_disjoint_and_deterministic(tmp_path, directory_names, sizes, held_out):
    for seed, name in enumerate(directory_names):
        write_color_dataset(tmp_path / name, each=8, seed=seed)
    splits = load_splits(tmp_path)
    sets = collect_pixel_sets(splits)
    assert list(map(len, sets)) == sizes
    assert len(set.union(*sets)) == sum(sizes)
    assert sets == collect_pixel_sets(load_splits(tmp_path))
    assert np.bincount(splits.test.targets).tolist() == [sizes[2] // 3] * 3
    assert splits.build_report().held_out == held_out
    for images in (splits.validation, splits.test):
        assert (2 - images.pixels.mean((1, 2)).argmax(1) == images.targets).all()


def test_splits_deduplicate_and_count_shared_images(tmp_path):
    for seed, name in enumerate(("train", "val", "test")):
        write_color_dataset(tmp_path / name, each=4, seed=seed)
    shutil.copy(tmp_path / "test/red/0.png", tmp_path / "train/red/copy.png")
    shutil.copy(tmp_path / "val/red/1.png", tmp_path / "train/blue/copy.png")
    Image.open(tmp_path / "test/red/2.png").save(tmp_path / "val/red/saved.bmp")
    Image.open(tmp_path / "test/red/3.png").save(tmp_path / "train/red/saved.bmp")
    splits = load_splits(tmp_path)
    sets = collect_pixel_sets(splits)
    assert (list(map(len, sets)), len(set.union(*sets))) == ([15, 11, 10], 36)
    assert collect_pixel_sets(splits) == sets
    assert splits.build_report().duplicates == 4
    assert [note[:10] for note in splits.build_report().notes] == ["Excluded 2", "Excluded 1"]


@pytest.mark.parametrize("directory_names", [[""], ["train", "test"]])
def test_splits_accept_unlabeled_images(tmp_path, directory_names):
    for seed, name in enumerate(directory_names):
        classes = write_color_dataset(tmp_path / f"classes{seed}", each=8, seed=seed)
        shutil.copytree(classes / "red", tmp_path / "data" / name)
    assert load_splits(tmp_path / "data").test.targets is None


def test_splits_find_unlabeled_training_set_with_sibling_directories(tmp_path):
    write_color_dataset(tmp_path / "test", each=2)
    shutil.copytree(
        write_color_dataset(tmp_path / "other", each=5, seed=1) / "red", tmp_path / "train"
    )
    assert load_splits(tmp_path).train_count == 5


def test_splits_reject_empty_duplicate_and_unmatched_directories(tmp_path):
    with pytest.raises(repmaf.InputError, match="has no images"):
        load_splits(tmp_path)
    write_color_dataset(tmp_path / "train", each=2)
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    with pytest.raises(repmaf.InputError, match=r"Every validation and test image.*6 copies"):
        load_splits(tmp_path)
    (tmp_path / "test/red").rename(tmp_path / "test/pink")
    with pytest.raises(repmaf.InputError, match="pink don't each match"):
        load_splits(tmp_path)
