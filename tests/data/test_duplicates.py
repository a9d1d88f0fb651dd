"""Validation and test images that copy training images."""

import shutil

import numpy as np
import pytest
from PIL import Image

import repmaf
from repmaf.data.preprocessing import Preprocessing
from repmaf.data.splits import Splits, find_evaluation_files
from repmaf.training.datasets import load_dataset
from repmaf.training.recipe import Recipe
from support import LABELS, write_color_dataset


@pytest.fixture
def data_directory(tmp_path):
    for seed, name in enumerate(("train", "val", "test")):
        write_color_dataset(tmp_path / name, each=4, size=(20, 28), seed=seed)
    return tmp_path


def count_evaluation_images(root):
    """Return the test image counts of `train`, `verify` and `report`."""
    splits = Splits(root, LABELS, Preprocessing(size=(12, 12)))
    test_paths = find_evaluation_files(root, LABELS, ()).paths
    return len(load_dataset(root, Recipe()).test), len(test_paths), len(splits.test)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("copy.png", {"compress_level": 0}),
        ("copy.bmp", {}),
        ("copy.jpg", {"quality": 50}),
        ("copy.jpg", {"quality": 95, "subsampling": 0, "progressive": True}),
    ],
)
@pytest.mark.parametrize(("source", "target"), [("train", "test"), ("test", "train")])
def test_resaved_copy_is_excluded(data_directory, source, target, name, options):
    image = Image.open(data_directory / source / "red/0.png")
    image.save(data_directory / target / "blue" / name, **options)
    expected = 12 if target == "test" else 11
    assert count_evaluation_images(data_directory) == (expected,) * 3


def test_resaved_rotated_jpeg_is_excluded(data_directory):
    exif = Image.Exif()
    exif[274] = 6
    photo_path = data_directory / "train/red/photo.jpg"
    Image.open(data_directory / "val/red/0.png").save(photo_path, exif=exif, quality=90)
    Image.open(photo_path).save(data_directory / "test/red/photo.jpg", exif=exif, quality=70)
    assert count_evaluation_images(data_directory) == (12, 12, 12)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_similar_image_is_kept(data_directory, suffix):
    """A fixed camera's frames differ only by a small defect."""
    pixels = np.array(Image.open(data_directory / "train/red/0.png"))
    pixels[4:6, 4:6] = 255
    Image.fromarray(pixels).save(data_directory / f"test/blue/defect{suffix}")
    assert count_evaluation_images(data_directory) == (13, 13, 13)


def test_duplicates_are_counted_and_keep_the_fingerprint(data_directory, monkeypatch):
    shutil.copy(data_directory / "train/red/0.png", data_directory / "val/red/copy.png")
    dataset = load_dataset(data_directory, Recipe(), stream=True)
    assert len(dataset.val) == 12
    assert dataset.notes[0].startswith("Excluded 1 copy of a training image from")
    monkeypatch.setattr("repmaf.training.datasets.remove_duplicates", lambda files, *rest: files)
    assert load_dataset(data_directory, Recipe()).fingerprint == dataset.fingerprint


def test_fully_duplicated_splits_fall_back_to_held_out_images(tmp_path):
    for name in ("train", "val", "test"):
        write_color_dataset(tmp_path / name, each=20)
    dataset = load_dataset(tmp_path, Recipe())
    assert (len(dataset.train), len(dataset.val), dataset.test) == (54, 6, None)
    assert len(find_evaluation_files(tmp_path, LABELS, dataset.held_out).paths) == 6
    splits = Splits(tmp_path, LABELS, dataset.preprocessing, dataset.held_out)
    assert (len(splits.validation), len(splits.test)) == (3, 3)
    with pytest.raises(repmaf.InputError, match=r"Every validation and test image.*60 copies"):
        find_evaluation_files(tmp_path, LABELS, ())


def test_held_out_copy_of_training_image_is_excluded(tmp_path):
    for path in list(write_color_dataset(tmp_path, each=20).glob("red/*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    dataset = load_dataset(tmp_path, Recipe())
    training, validation = (
        {image.numpy().tobytes() for image in next(examples.iterate_pixels(100))}
        for examples in (dataset.train, dataset.val)
    )
    assert not training & validation
    assert len(find_evaluation_files(tmp_path, LABELS, dataset.held_out).paths) == len(dataset.val)
