import pytest
import torch
from PIL import Image

import repmaf
from support import build_tiny_network


def test_numbered_directories_need_labels_with_a_bare_state_dict(cli, tmp_path):
    numbers = [str(number) for number in range(12)]
    for name in numbers:
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), (int(name), 0, 0)).save(tmp_path / "data" / name / "0.png")
    (tmp_path / "data/notes.txt").touch()
    (labels_path := tmp_path / "labels.txt").write_text("\n".join(numbers))
    torch.save(
        build_tiny_network("repvgg", classes=12).state_dict(), weights := tmp_path / "bare.pth"
    )
    options = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "input_size": (8, 8)}
    path = repmaf.export(weights, **options).path
    with pytest.raises(repmaf.InputError, match="two possible orders"):
        repmaf.verify(path, data=tmp_path / "data")
    repmaf.export(weights, path, labels=labels_path, **options)
    result = cli("verify", path, "--data", tmp_path / "data")
    assert "12 in" in result.out
    assert "Skipped 1 file" in result.err


def test_export_rejects_capitalized_labels_in_another_order(checkpoint, tmp_path):
    (labels_path := tmp_path / "labels.txt").write_text("Green\nazure\nRed\n")
    with pytest.raises(repmaf.InputError, match="another order"):
        repmaf.export(checkpoint, tmp_path / "model.onnx", labels=labels_path)
