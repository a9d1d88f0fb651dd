"""Split names, links, skipped files and training output inside a data directory."""

import sys

import pytest

import repmaf
from repmaf.data.directories import list_split
from repmaf.data.layout import describe_ambiguous_class_names, find_splits
from repmaf.data.scanning import SkippedPaths, list_images
from repmaf.data.splits import find_evaluation_files

PETS = ("cat", "dog")
needs_symlinks = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")


def touch_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def touch_splits(root, *splits):
    touch_files(root, *(f"{split}/{label}/0.png" for split in splits for label in PETS))


def find_split_names(root, **options):
    splits = find_splits(root, **options)
    return {name: path.relative_to(root).as_posix() for name, path in splits.items()}


def list_names(root, labels=PETS):
    skipped = SkippedPaths()
    paths = list_split(root, labels, skipped).paths
    return [path.relative_to(root).as_posix() for path in paths], " ".join(skipped.format_notes())


@pytest.mark.parametrize(
    "expected",
    [
        {"train": "Training", "val": "VALIDATION", "test": "Testing"},
        {"train": "training_set", "test": "test_set"},
        {"train": "train", "test": "testing"},
        {"train": "seg_train/seg_train", "test": "seg_test/seg_test"},
        {"train": "train2017", "val": "val2017"},
        {"train": "TrainData", "val": "devset", "test": "Test Images"},
        {"train": "1-train", "val": "eval"},
        {"train": "train", "val": "dev", "test": "eval"},
        {"train": "asl_alphabet_train", "test": "asl_alphabet_test"},
        {"train": "flowers_train"},
    ],
)
def test_find_splits_recognizes_standard_split_names(tmp_path, expected):
    touch_splits(tmp_path, *expected.values())
    assert find_split_names(tmp_path) == expected


@pytest.mark.parametrize(
    "files",
    [
        ["bus/0.png", "train/0.png", "test/0.png"],
        ["bullet_train/a/0.png", "test_tube/a/0.png"],
        ["trainers/a/0.png", "devil/a/0.png", "contest/a/0.png"],
        ["bus/city/0.png", "car/0.png", "ship/0.png", "train/steam/0.png", "train/electric/0.png"],
    ],
)
def test_find_splits_keeps_classes_with_split_like_names(tmp_path, files):
    touch_files(tmp_path, *files)
    assert find_splits(tmp_path) == {"train": tmp_path}


def test_ambiguous_train_directory_is_rejected_unless_labels_disambiguate(tmp_path):
    touch_files(tmp_path, "bus/city/0.png", "train/steam/0.png", "train/electric/0.png")
    with pytest.raises(repmaf.InputError, match="may be a split, or a class like bus"):
        find_splits(tmp_path)
    assert find_split_names(tmp_path, labels=("bus", "train")) == {"train": "."}
    assert find_split_names(tmp_path, labels=("electric", "steam")) == {"train": "train"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["Training/0.png", "Testing/0.png"], "splits with no class directories"),
        (["train2014/cat/0.png", "train2017/cat/0.png"], "both train2014 and train2017"),
    ],
)
def test_find_splits_rejects_unusable_splits(tmp_path, files, message):
    touch_files(tmp_path, *files)
    with pytest.raises(repmaf.InputError, match=message):
        find_splits(tmp_path)


def test_unrecognized_split_names_add_warning_note(tmp_path):
    touch_splits(tmp_path, "lernen", "pruefen")
    (note,) = describe_ambiguous_class_names(tmp_path, find_splits(tmp_path), ["lernen", "pruefen"])
    assert "Reading lernen, pruefen as classes" in note


def test_every_skipped_entry_is_counted(tmp_path):
    touch_splits(tmp_path, "train", "val", "val_old")
    touch_files(tmp_path, "test/0.png", "masks/0.png", "cover.png", "val/loose.png", "README.md")
    touch_files(tmp_path, "val/cat/1.HEIC", "val/cat/.2.png", "val/cat/3", "val/cat/Thumbs.db")
    notes = find_evaluation_files(tmp_path, PETS, ()).notes
    assert [note.partition(":")[0] for note in notes] == [
        "Skipped 2 files with no image extension",
        "Skipped 1 image in a format that Pillow can't read (convert to JPEG or PNG)",
        "Skipped 2 images outside the class directories",
        "Skipped 1 hidden entry",
        "Skipped 2 directories outside the splits",
        "Skipped 1 split with no class directories",
    ]


def test_listing_is_depth_first_and_accepts_pillow_extensions(tmp_path):
    expected = ["cat/a/z.jpe", "cat/a.b.TGA", "cat/b.jpg/0.jp2", "cat/c.pnm", "dog/0.png"]
    touch_files(tmp_path, *expected)
    assert list_names(tmp_path) == (expected, "")


def test_heic_is_listed_when_a_plugin_is_registered(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules["PIL.Image"].EXTENSION, ".heic", "HEIF")
    touch_files(tmp_path, "0.heic")
    assert list_images([tmp_path], SkippedPaths())[tmp_path].images == [tmp_path / "0.heic"]


@needs_symlinks
def test_each_directory_is_read_once_through_links(tmp_path):
    root = tmp_path / "data"
    touch_files(tmp_path, "data/cat/z/0.png", "data/dog/0.png", "more/0.png")
    links = {
        "cat/a": "z",
        "cat/dogs": "../dog",
        "dog/cats": "../cat",
        "dog/up": "..",
        "dog/more": "../../more",
        "alias": "cat",
        "self": ".",
        "../more/back": "../data/dog",
        "dog/loop": "loop",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    names, notes = list_names(root)
    assert names == ["cat/z/0.png", "dog/0.png", "dog/more/0.png"]
    assert "1 link with a missing target" in notes
    assert "7 links to a parent directory or one that is already read" in notes


@needs_symlinks
@pytest.mark.parametrize("link", ["train/cow", "train/001.Albatross", "test"])
def test_dangling_class_or_split_link_is_rejected(tmp_path, link):
    touch_splits(tmp_path, "train")
    (tmp_path / link).symlink_to("unmounted")
    with pytest.raises(repmaf.InputError, match=f"{link} links to unmounted"):
        find_evaluation_files(tmp_path, PETS, ())


@pytest.mark.parametrize("run", [".", "run", "runs/first", "test", "eval/first", "cat/run"])
def test_run_directory_is_excluded_from_dataset(tmp_path, run):
    touch_splits(tmp_path, ".")
    touch_files(tmp_path, f"{run}/last.pth", f"{run}/curves.png", f"{run}/a.mlpackage/Data/a.bin")
    paths = find_evaluation_files(tmp_path, PETS, ()).paths
    assert paths == [tmp_path / "cat/0.png", tmp_path / "dog/0.png"]


def test_run_directory_with_plot_is_not_listed_as_class(tmp_path):
    touch_files(tmp_path, "cat/0.png", "dog/0.png", "run/last.pth", "run/paths.png")
    names, notes = list_names(tmp_path)
    assert names == ["cat/0.png", "dog/0.png"]
    assert "1 directory of training output" in notes


def test_numbered_directories_need_an_explicit_order(tmp_path):
    numbers = [str(number) for number in range(12)]
    touch_files(tmp_path, *(f"{name}/0.png" for name in numbers))
    with pytest.raises(repmaf.InputError, match=r"two possible orders.*--labels"):
        find_evaluation_files(tmp_path, numbers, ())
    numeric = find_evaluation_files(tmp_path, numbers, (), explicit_labels=True)
    assert numeric.targets.tolist() == [int(name) for name in sorted(numbers)]
    assert find_evaluation_files(tmp_path, sorted(numbers), ()).targets.tolist() == list(range(12))


def test_ten_numbered_directories_have_one_order(tmp_path):
    touch_files(tmp_path, *(f"{number}/0.png" for number in range(10)))
    assert find_evaluation_files(tmp_path, list("0123456789"), ()).targets.tolist() == list(
        range(10)
    )
