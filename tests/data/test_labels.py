"""Label files, and the matching of labels to directories and checkpoints."""

from pathlib import Path

import pytest

import repmaf
from repmaf.data.directories import list_split
from repmaf.data.labels import read_labels, require_same_order
from repmaf.data.scanning import SkippedPaths


@pytest.mark.parametrize(
    "text", ["cat\ncafé au lait", "\ufeffcat\r\ncafé au lait\r\n", "\n cat \r\rcafé au lait\t\n\n"]
)
def test_read_labels_accepts_bom_crlf_and_blank_lines(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.txt", 2) == ("cat", "café au lait")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"label\ncat\ndog", "3 labels but the model has 2"), ("cat\ndog".encode("utf-16"), "UTF-8")],
)
def test_read_labels_rejects_header_and_utf16(tmp_path, content, message):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(repmaf.InputError, match=message):
        read_labels(tmp_path / "labels.txt", 2)


def test_list_split_matches_directory_names_and_skips_system_files(tmp_path):
    names = ["Cat/a.JPG", "Cat/._a.JPG", "Cat/Thumbs.db", "cafe\u0301/x/b.png", ".cache/c.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    files = list_split(tmp_path, ["dog", "café", "cat"], SkippedPaths())
    assert dict(zip([path.name for path in files.paths], files.targets, strict=True)) == {
        "a.JPG": 2,
        "b.png": 1,
    }


def test_read_labels_normalizes_no_break_space(tmp_path):
    (tmp_path / "labels.txt").write_text("sea\xa0lion\ncat\n", "utf-8")
    assert read_labels(tmp_path / "labels.txt", 2) == ("sea lion", "cat")


CHECKPOINT_LABELS = ("café", "sea_lion", "n01440764 tench", "C++", "C#")


@pytest.mark.parametrize(
    "labels",
    [
        ("Sea_Lion", "Café", "n01440764 tench", "C++", "C#"),
        ("sea lion", "coffee", "fish", "C++", "C#"),
        ("seal", "cafe\u0301", "fish", "C++", "C#"),
        ("seal", "CAFE", "fish", "C++", "C#"),
        ("0 SeaLions", "1 coffee", "2 fish", "3 plus", "4 sharp"),
        ("Tench", "seal", "coffee", "C++", "C#"),
        ("café", "sea_lion", "n01440764 tench", "c#", "c++"),
    ],
)
def test_require_same_order_rejects_moved_label(labels):
    with pytest.raises(repmaf.InputError, match=r"labels\.txt has .* another order"):
        require_same_order(labels, CHECKPOINT_LABELS, Path("labels.txt"))


@pytest.mark.parametrize(
    ("labels", "checkpoint_labels"),
    [
        (CHECKPOINT_LABELS, CHECKPOINT_LABELS),
        (("Cafe", "Sea lion", "tench", "c++", "c#"), CHECKPOINT_LABELS),
        (("咖啡", "Seelöwe", "Schleie", "+", "#"), CHECKPOINT_LABELS),
        (("Glass", "Glasses"), ("glass", "glasses")),
        (("crane", "crane"), ("n02012849 crane", "n03126707 crane")),
    ],
)
def test_require_same_order_accepts_renamed_labels(labels, checkpoint_labels):
    assert require_same_order(labels, checkpoint_labels, Path("labels.txt")) is None
