"""Selection of the held_out-out set, and its recovery by later commands."""

import shutil

import numpy as np

from repmaf.data.directories import list_split
from repmaf.data.holdout import choose_held_out, compute_ranks, split_held_out
from repmaf.data.preprocessing import Preprocessing
from repmaf.data.scanning import SkippedPaths
from repmaf.data.splits import Splits, find_evaluation_files
from support import LABELS, write_color_dataset


def compute_rank_limits(directory):
    files = list_split(directory, LABELS, SkippedPaths())
    return choose_held_out(compute_ranks(files.paths), files.targets)


def read_contents(files):
    return {path.read_bytes() for path in files.paths}


def test_held_out_set_is_stable_after_rename_copy_and_addition(tmp_path):
    limits = compute_rank_limits(directory := write_color_dataset(tmp_path / "data", each=40))
    held_out, training = map(
        read_contents, split_held_out(list_split(directory, LABELS, SkippedPaths()), limits)
    )
    assert (len(held_out), len(training)) == (12, 108)
    for path in list(directory.glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"copy {path.stem}"))
        path.rename(path.with_stem(f"moved {path.stem}"))
    shutil.copytree(
        write_color_dataset(tmp_path / "new", 30, seed=1), directory, dirs_exist_ok=True
    )
    evaluation = read_contents(find_evaluation_files(directory, LABELS, limits))
    assert held_out <= evaluation
    assert not evaluation & training


def test_find_evaluation_files_returns_every_image_of_unrelated_dataset(tmp_path):
    limits = compute_rank_limits(write_color_dataset(tmp_path / "data", each=40))
    other = write_color_dataset(tmp_path / "other", each=10, seed=1)
    assert len(find_evaluation_files(other, LABELS, limits).paths) == 30


def test_splits_draw_validation_and_test_from_held_out_set(tmp_path):
    limits = compute_rank_limits(write_color_dataset(tmp_path, each=40))
    splits = Splits(tmp_path, LABELS, Preprocessing(size=(12, 12)), limits)
    assert (splits.train_count, len(splits.validation), len(splits.test)) == (108, 6, 6)
    assert splits.build_report().held_out


def test_choose_held_out_uses_smaller_fraction_of_large_dataset():
    ranks = np.random.default_rng(0).permutation(50_000)
    limits = choose_held_out(ranks, targets := np.arange(50_000) % 10)
    assert np.bincount(targets[ranks <= np.array(limits)[targets]]).tolist() == [250] * 10


def test_splits_add_half_of_test_set_to_small_held_out_set(tmp_path):
    limits = compute_rank_limits(write_color_dataset(tmp_path / "train", each=40))
    write_color_dataset(tmp_path / "test", each=20, seed=1)
    splits = Splits(tmp_path, LABELS, Preprocessing(size=(12, 12)), limits)
    assert (splits.train_count, len(splits.validation), len(splits.test)) == (108, 42, 30)
