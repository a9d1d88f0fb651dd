import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import repmaf
from repmaf.errors import InterruptedRunError
from repmaf.progress import Progress
from repmaf.training.recipe import BUILT_IN_RECIPES, Recipe
from repmaf.training.run_directory import lock_run_directory, read_run
from support import LABELS, ROOT, assert_same_weights, load_weights, run_python

SMALL_RUN_OPTIONS = {"widths": (8, 16), "depths": (1, 1), "batch": 16}


class InterruptingProgress(Progress):
    def __init__(self, interrupt_fraction):
        self.interrupt_fraction = interrupt_fraction

    def update(self, task, done):
        if task.startswith("Epoch") and done > self.interrupt_fraction:
            raise KeyboardInterrupt


def test_trained_model_is_accurate_and_exports(cli, color_dataset, tmp_path):
    options = ("--widths", "8,16", "--depths", "1,1", "--epochs", "9", "--resize", "pad")
    result = cli(
        "train", "--data", color_dataset, "--out", tmp_path, "--input-size", "12x16", *options
    )
    assert "top-1 100.00% on 30 images" in result.out
    assert "Input: 12x16 (height x width), the whole image scaled to fit" in result.err
    assert repmaf.inspect(tmp_path / "last.pth").resumable
    metrics = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [float(row["epoch"]) for row in metrics] == [3, 6, 9]
    assert Image.open(tmp_path / "curves.png").width > 500
    assert "red,red,10" in (tmp_path / "confusion.csv").read_text()

    artifact = repmaf.export(tmp_path / "best.pth").path
    assert repmaf.verify(artifact, data=color_dataset).accuracy.artifact_top1 == 100
    assert repmaf.verify(artifact, data=color_dataset / "train").accuracy.images == 12  # Held out.
    prediction_report = repmaf.predict(
        artifact, [color_dataset / "test" / label / "0.png" for label in LABELS]
    )
    assert tuple(prediction.top[0].label for prediction in prediction_report.predictions) == LABELS
    example = run_python(
        ROOT / "runtimes/ort_example.py", artifact, color_dataset / "test/red/0.png"
    )
    assert example.stdout.split()[0] == "red"


def test_default_recipe_learns_small_feature_at_image_edge(tmp_path):
    """Use the defaults, except for a smaller network and fewer epochs, which save time."""
    rng = np.random.default_rng(0)
    for index in range(120):
        image = Image.fromarray(rng.integers(40, 200, (6, 8, 3), np.uint8)).resize((640, 480))
        label = index % 2
        if label:
            top = int(rng.integers(4, 460))
            image.paste("white", (620, top, 636, top + 16))
        path = tmp_path / ("train" if index < 80 else "test") / str(label) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    report = repmaf.train(
        tmp_path, tmp_path / "run", widths=(8, 8, 16), depths=(1, 1, 1), epochs=30
    )
    assert repmaf.load_checkpoint(report.best).preprocessing.size == (168, 224)
    assert report.test_top1 >= 95


@pytest.mark.parametrize("interrupt_fraction", [0.2, 0.9])
@pytest.mark.usefixtures("cpu_only")
def test_progressive_resizing_resumes_exactly(
    color_dataset, tmp_path, monkeypatch, interrupt_fraction
):
    monkeypatch.setattr("repmaf.training.schedule._MIN_IMAGES_FOR_RESIZING", 0)
    monkeypatch.setattr("repmaf.training.schedule._MIN_RESIZED_SIDE", 4)
    monkeypatch.setattr("repmaf.training.trainer.SAVE_INTERVAL_SECONDS", 0)
    options = {"widths": (8, 16), "depths": (1, 1), "batch": 16, "epochs": 3}
    with pytest.raises(InterruptedRunError, match="--resume"):
        repmaf.train(
            color_dataset,
            tmp_path / "interrupted",
            progress=InterruptingProgress(interrupt_fraction),
            **options,
        )
    state = repmaf.load_checkpoint(tmp_path / "interrupted/last.pth").trainer["run"]
    assert (state["progressive_resizing"], state["step"] > 0) == (True, True)
    monkeypatch.setattr("repmaf.training.trainer.SAVE_INTERVAL_SECONDS", 60)
    resumed = repmaf.train(color_dataset, tmp_path / "interrupted", resume=True)
    uninterrupted = repmaf.train(color_dataset, tmp_path / "uninterrupted", **options)
    assert_same_weights(resumed.last, uninterrupted.last)
    assert [epoch.loss for epoch in resumed.history] == [
        epoch.loss for epoch in uninterrupted.history
    ]


@pytest.mark.usefixtures("cpu_only")
def test_weights_are_independent_of_streaming_and_test_split(color_dataset, tmp_path):
    train_only = shutil.copytree(color_dataset / "train", tmp_path / "data")
    baseline = repmaf.train(color_dataset, tmp_path / "baseline", epochs=2, **SMALL_RUN_OPTIONS)
    streamed = repmaf.train(
        train_only, tmp_path / "streamed", epochs=2, stream=True, **SMALL_RUN_OPTIONS
    )
    assert_same_weights(baseline.best, streamed.best)
    assert (baseline.test_images, streamed.test_top1) == (30, None)


def test_checkpoint_defaults_to_ema_and_stores_raw_weights(color_dataset, tmp_path):
    report = repmaf.train(
        color_dataset, tmp_path, recipe=Recipe(ema_share=0.5), epochs=2, **SMALL_RUN_OPTIONS
    )
    assert_same_weights(report.best, report.last)
    assert repmaf.load_checkpoint(report.last).source.weights == "ema"
    raw = repmaf.load_checkpoint(report.last, weights="raw")
    key = "head.linear.weight"
    assert not torch.equal(raw.model.state_dict()[key], load_weights(report.last)[key])


def test_fine_tuning_keeps_backbone_and_known_class_rows(checkpoint, color_dataset, tmp_path):
    data = shutil.copytree(color_dataset / "train", tmp_path / "data")
    shutil.rmtree(data / "blue")
    (data / "green").rename(data / "verdant")
    (data / "red").rename(data / "Red")
    frozen = repmaf.train(data, tmp_path / "a", init=checkpoint, epochs=1, learning_rate=1e-12)
    initial, tuned = repmaf.load_checkpoint(checkpoint), repmaf.load_checkpoint(frozen.best)
    assert (tuned.labels, tuned.preprocessing) == (("Red", "verdant"), initial.preprocessing)
    torch.testing.assert_close(
        tuned.model.stem.unit.conv.weight, initial.model.stem.unit.conv.weight
    )
    torch.testing.assert_close(
        tuned.model.head.linear.weight[0], initial.model.head.linear.weight[2]
    )
    assert repmaf.train(data, tmp_path / "b", init=checkpoint, epochs=10).val_top1 == 100
    resumed = repmaf.train(data, tmp_path / "b", init=checkpoint, epochs=11, resume=True)
    assert resumed.best_epoch == 11
    with pytest.raises(
        repmaf.InputError, match="initial checkpoint has model = repmaf-v2, not vgg"
    ):
        repmaf.train(data, tmp_path / "c", init=checkpoint, model="vgg")


def test_resume_with_same_recipe_keeps_stored_overrides(checkpoint, color_dataset, tmp_path):
    def train_and_get_settings(recipe, **options):
        repmaf.train(color_dataset, tmp_path, recipe=recipe, resume=True, **options)
        stored_recipe = read_run(tmp_path).state.recipe
        return stored_recipe.epochs, stored_recipe.learning_rate

    recipe = BUILT_IN_RECIPES["paper"].copy_with(epochs=2)
    assert train_and_get_settings(recipe, init=checkpoint, epochs=1) == (1, 0.025)
    assert train_and_get_settings(recipe) == (1, 0.025)
    assert train_and_get_settings(recipe.copy_with(epochs=3)) == (3, 0.025)


def test_train_stops_at_time_limit(color_dataset, tmp_path):
    report = repmaf.train(color_dataset, tmp_path, minutes=1e-9, **SMALL_RUN_OPTIONS)
    assert [epoch.images for epoch in report.history] == [16]


def test_compiled_bf16_loss_matches_eager_fp32(color_dataset, tmp_path, monkeypatch):
    """Trace the model as one graph with a pass-through backend, and emulate BF16."""
    torch_compile = torch.compile
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    def compile_with_recording(model, **options):
        return torch_compile(model, backend=record_graph, **options)

    baseline = repmaf.train(color_dataset, tmp_path / "baseline", epochs=1, **SMALL_RUN_OPTIONS)
    monkeypatch.setattr("torch.compile", compile_with_recording)
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": True})
    compiled = repmaf.train(
        color_dataset,
        tmp_path / "compiled",
        recipe=Recipe(compile=True),
        epochs=1,
        **SMALL_RUN_OPTIONS,
    )
    assert len(graphs) == 1
    assert compiled.history[0].loss == pytest.approx(baseline.history[0].loss, rel=0.05)


def test_train_rejects_overwrite_and_mismatched_resume(color_dataset, tmp_path):
    last = repmaf.train(color_dataset, tmp_path, epochs=1, **SMALL_RUN_OPTIONS).last
    original_bytes = last.read_bytes()
    for options, message in (
        ({"data": color_dataset}, "Pass --resume"),
        ({"data": color_dataset / "test", "resume": True}, "other images"),
        ({"data": color_dataset, "resume": True, "model": "vgg"}, "model = repmaf-v2, not vgg"),
        ({"data": color_dataset, "resume": True, "recipe": "paper"}, "base = fast, not paper"),
    ):
        with pytest.raises(repmaf.InputError, match=message):
            repmaf.train(out=tmp_path, epochs=2, **options)
    with (
        lock_run_directory(tmp_path),
        pytest.raises(repmaf.InputError, match="is locked by another run"),
    ):
        repmaf.train(color_dataset, tmp_path, epochs=2, resume=True)
    assert last.read_bytes() == original_bytes
    last.unlink()
    with pytest.raises(repmaf.InputError, match=r"already contains a run \(best\.pth\)"):
        repmaf.train(color_dataset, tmp_path, resume=True)


def test_divergence_keeps_last_finite_checkpoint(color_dataset, tmp_path):
    last = repmaf.train(color_dataset, tmp_path, recipe="paper", epochs=1, **SMALL_RUN_OPTIONS).last
    original_bytes = last.read_bytes()
    with pytest.raises(repmaf.InputError, match="diverged"):
        repmaf.train(color_dataset, tmp_path, resume=True, epochs=9, learning_rate=1e30)
    assert last.read_bytes() == original_bytes
    assert repmaf.train(color_dataset, tmp_path, resume=True, epochs=3).history[-1].epoch == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs"),
        ({"batch": 1}, "batch"),
        ({"input_size": (2, 2)}, "--input-size"),
        ({"model": "repmaf"}, "Did you mean"),
        ({"init": "missing.pth"}, "missing.pth: No such file"),
    ],
)
def test_invalid_options_write_no_checkpoint(color_dataset, tmp_path, options, message):
    with pytest.raises(repmaf.InputError, match=message):
        repmaf.train(color_dataset, tmp_path, **SMALL_RUN_OPTIONS | options)
    assert not list(tmp_path.glob("*.pth"))
