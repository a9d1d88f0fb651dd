import csv
from xml.etree import ElementTree

import numpy as np

from repmaf.training.charts import write_confusion_matrix


def test_confusion_matrix_counts_pairs_and_escapes_labels(tmp_path):
    labels = ["=1+1", '$\\x$ <b>, "q"', "\u732b"]
    write_confusion_matrix(
        tmp_path, "test", labels, np.array([0, 0, 1, 2, 2]), np.array([0, 0, 2, 2, 1])
    )
    rows = list(csv.reader((tmp_path / "confusion.csv").read_text("utf-8").splitlines()))
    assert rows[:3] == [
        ["true", "predicted", "images"],
        ["'=1+1", "'=1+1", "2"],
        [*labels[1:], "1"],
    ]
    assert set(labels) <= set(ElementTree.parse(tmp_path / "confusion.svg").getroot().itertext())


def test_confusion_plot_shows_50_classes_with_most_errors(tmp_path):
    targets = np.arange(5000)
    labels = [f"class {index}" for index in targets]
    write_confusion_matrix(tmp_path, "test", labels, targets, np.minimum(targets, 4990))
    svg_texts = set(ElementTree.parse(tmp_path / "confusion.svg").getroot().itertext())
    assert len(svg_texts & set(labels)) == 50
    assert "class 4999" in svg_texts


def test_confusion_matrix_lists_non_finite_logits_separately(tmp_path):
    write_confusion_matrix(tmp_path, "test", ["cat", "dog"], np.array([0, 1]), np.array([-1, 1]))
    rows = (tmp_path / "confusion.csv").read_text().splitlines()
    assert rows[1:] == ["cat,(non-finite logits),1", "dog,dog,1"]
