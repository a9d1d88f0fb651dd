import hashlib
import pickle
from pathlib import Path

import numpy as np
import pytest
import torchvision
from PIL import Image

import repmaf
from repmaf.data.layout import find_splits
from repmaf.training.datasets import load_dataset
from repmaf.training.recipe import Recipe
from support import write_color_dataset


def load_all_pixels(examples):
    return np.concatenate(list(examples.iterate_pixels(50)))


def test_held_out_set_is_stratified_and_disjoint_from_training_set(tmp_path):
    dataset = load_dataset(write_color_dataset(tmp_path, each=40), Recipe())
    assert np.bincount(dataset.val.targets).tolist() == [4, 4, 4]
    pixels = np.concatenate([load_all_pixels(dataset.train), load_all_pixels(dataset.val)])
    assert len(np.unique(pixels, axis=0)) == 120
    values = load_all_pixels(dataset.train).reshape(-1, 3) / 255
    np.testing.assert_allclose(dataset.preprocessing.mean, values.mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(dataset.preprocessing.std, values.std(axis=0), atol=1e-4)


def test_load_dataset_uses_validation_directory_and_downscales_large_images(tmp_path):
    write_color_dataset(tmp_path / "Train", each=2, size=(300, 400))
    write_color_dataset(tmp_path / "valid", each=1)
    dataset = load_dataset(tmp_path, Recipe())
    assert (len(dataset.train), len(dataset.val), dataset.preprocessing.size) == (6, 3, (168, 224))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["0.png"], "no class directories"),
        (["cat/0.png", "cat/1.png"], "two or more"),
        (["cat/0.png", "dog/0.png"], "none can be held out"),
        (["test/cat/0.png"], "no train directory"),
        (["train/cat/0.png", "train/dog/0.png", "val/cow/0.png"], "cow"),
        (["train/cat/0.png", "train/dog/0.png", "test/cat/0.png"], "same classes.*lacks: dog"),
        (["cat/0.png", "dog/0.png", "cow/.hidden.png"], "no images in: cow"),
    ],
)
def test_load_dataset_rejects_invalid_layout(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    with pytest.raises(repmaf.InputError, match=message):
        load_dataset(tmp_path, Recipe())


@pytest.mark.parametrize("stream", [False, True])
def test_load_dataset_lists_all_unreadable_images(tmp_path, stream):
    for split in ("train", "test"):
        (write_color_dataset(tmp_path / split, each=3) / "red" / f"{split}.jpg").write_text(
            "<html>"
        )
    with pytest.raises(repmaf.InputError, match=r"test\.jpg.*train\.jpg"):
        load_dataset(tmp_path, Recipe(), stream=stream)


def test_load_dataset_ignores_case_and_system_files(tmp_path):
    clean, irregular = tmp_path / "clean", tmp_path / "irregular"
    for root, names in ((clean, ("train", "val")), (irregular, ("TRAIN", "Valid"))):
        for seed, name in enumerate(names):
            write_color_dataset(root / name, each=3, seed=seed)
    (irregular / "Valid/red").rename(irregular / "Valid/RED")
    for path in list(irregular.glob("*/*/*.png")):
        path.rename(path.with_name(f"{path.stem} \u732b \xe9.PNG"))
    for ignored_name in (".DS_Store", "Thumbs.db", "._0.png", ".cache/0.png", "@eaDir/0.png"):
        for directory in (irregular, irregular / "TRAIN", irregular / "TRAIN/blue"):
            (directory / ignored_name).parent.mkdir(exist_ok=True)
            (directory / ignored_name).write_bytes(b"not an image")
    actual, expected = (load_dataset(root, Recipe()) for root in (irregular, clean))
    assert actual.labels == expected.labels
    assert np.array_equal(load_all_pixels(actual.train), load_all_pixels(expected.train))
    assert sorted(actual.val.targets) == sorted(expected.val.targets)


def test_load_dataset_streams_when_memory_is_insufficient(tmp_path, monkeypatch):
    assert not load_dataset(write_color_dataset(tmp_path, each=5), Recipe()).train.is_streamed
    monkeypatch.setattr("repmaf.training.dataset_sources.get_max_images_in_memory", lambda size: 14)
    assert load_dataset(tmp_path, Recipe()).train.is_streamed


@pytest.mark.parametrize("class_count", [10, 100])
def test_load_dataset_reads_torchvision_cifar(tmp_path, monkeypatch, class_count):
    """Use synthetic files in CIFAR's layout, which torchvision itself reads."""
    dataset_class = getattr(torchvision.datasets, f"CIFAR{class_count}")
    directory = tmp_path / "hub" / "datasets" / dataset_class.base_folder
    directory.mkdir(parents=True)

    def write_pickle(name, content):
        (directory / name).write_bytes(pickle.dumps(content))
        return [name, hashlib.md5((directory / name).read_bytes()).hexdigest()]

    red_images = np.tile(np.repeat(np.array([200, 0, 0], np.uint8), 1024), (2 * class_count, 1))
    red_images[:, 0] = np.arange(len(red_images))
    batch = {"data": red_images, "labels": [*range(class_count)] * 2}
    monkeypatch.setattr(dataset_class, "train_list", [write_pickle("train", batch)])
    monkeypatch.setattr(dataset_class, "test_list", [write_pickle("test", batch)])
    name, md5 = write_pickle("meta", {"names": list(map(str, range(class_count)))})
    monkeypatch.setattr(dataset_class, "meta", {"filename": name, "key": "names", "md5": md5})
    monkeypatch.setattr(dataset_class, "download", lambda self: None)
    monkeypatch.setattr("torch.hub.get_dir", lambda: tmp_path / "hub")
    for data in (directory.parent, Path(f"cifar{class_count}")):
        dataset = load_dataset(data, Recipe())
        assert len(dataset.labels) == len(dataset.val) == class_count
        assert len(dataset.test) == 2 * class_count
        assert load_all_pixels(dataset.train)[0, 5, 5].tolist() == [200, 0, 0]
        with pytest.raises(repmaf.InputError, match="--stream requires an image directory"):
            load_dataset(data, Recipe(), stream=True)
        with pytest.raises(repmaf.InputError, match="Only train and table read"):
            find_splits(data)
    (directory / "test").write_bytes(b"truncated")
    with pytest.raises(repmaf.InputError, match="is incomplete or corrupt"):
        load_dataset(directory.parent, Recipe())


def test_output_directory_inside_data_is_not_a_class(cli, tmp_path):
    data = write_color_dataset(tmp_path, each=8)
    (data / "red/notes.txt").touch()
    sizes = {"model": "repvgg", "widths": (8, 8), "depths": (1, 1)}
    best = repmaf.train(data, data / "runs/first", epochs=1, **sizes).best
    assert repmaf.load_checkpoint(best).labels == ("blue", "green", "red")
    result = cli("train", "--data", data, "--out", best.parent, "--resume", "--epochs", 2)
    assert result.code == 0
    assert "Skipped 1 directory of training output" in result.err
    assert "red/notes.txt" in result.err.replace("\\", "/")
