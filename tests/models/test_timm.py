"""Models from timm: fusion, preprocessing, pretrained weights and fine-tuning."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import repmaf
from repmaf.data.labels import map_class_indices
from repmaf.data.preprocessing import Preprocessing
from support import LABELS, mark_slow_cases, randomize_batch_norms, skip_test_unless_ci

SIZES = [(641, 427), (333, 517), (225, 224), (97, 61), (1200, 301)]


@pytest.fixture(scope="module")
def photos():
    originals = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    return [originals[index % 2].resize(size) for index, size in enumerate(SIZES)]


def count_convolutions(model):
    return sum(isinstance(layer, torch.nn.Conv2d) for layer in model.modules())


# benchmarks/figures.py fuses and exports all six re-parameterizable timm models.
@pytest.mark.parametrize(
    "name", mark_slow_cases(["repvgg_a0", "fastvit_t8", "repvit_m0_9"], "fastvit_t8")
)
def test_fuse_matches_timm_reparameterization_without_its_methods(name, monkeypatch):
    torch.manual_seed(0)
    model = randomize_batch_norms(timm.create_model(name)).double()
    for key, scale in model.named_parameters():
        if key.endswith("gamma"):  # Initial layer scales are small enough to hide errors.
            scale.data.uniform_(0.5, 1)
    timm_count = count_convolutions(timm.utils.reparameterize_model(model))
    x = torch.randn(2, 3, 64, 64).double()
    for layer_class in {type(layer) for layer in model.modules()}:
        for method in {"fuse", "reparameterize", "switch_to_deploy"} & set(dir(layer_class)):
            monkeypatch.setattr(layer_class, method, None)
    fused, report = repmaf.fuse(model, x)
    with torch.no_grad():
        assert (fused(x) - model(x)).abs().max() < 1e-9 * model(x).abs().max()
    assert report.convolutions_after <= timm_count


@pytest.mark.parametrize("size", [(224, 224), (96, 161)])
@pytest.mark.parametrize(
    ("mode", "resize"), [("center", "crop"), ("squash", "stretch"), ("border", "pad")]
)
def test_resize_image_matches_timm_transform(size, mode, resize, photos):
    normalization = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    preprocessing = Preprocessing(
        size=size, resize=resize, interpolation="pillow-bicubic", crop_share=0.9, **normalization
    )
    timm_transform = timm.data.create_transform(
        (3, *size),
        interpolation="bicubic",
        crop_pct=0.9,
        crop_mode=mode,
        normalize=False,
        **normalization,
    )
    for image in photos:
        np.testing.assert_array_equal(
            preprocessing.resize_image(image), timm_transform(image).permute(1, 2, 0)
        )
    assert preprocessing.resize_image(Image.new("RGB", (1, 10**6))).shape == (*size, 3)


def test_pretrained_export_matches_timm_predictions(photos, tmp_path, monkeypatch):
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        skip_test_unless_ci(f"the hub's weights can't be fetched: {error}")
    monkeypatch.chdir(tmp_path)
    artifact = repmaf.export(model="timm:resnet18.a1_in1k").path
    assert artifact.name == "resnet18.a1_in1k.onnx"
    labels = repmaf.inspect(artifact).labels
    assert map_class_indices(["n01443537", "Tench"], labels) == [1, 0]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for image in photos:
        image.save("photo.png")
        expected = model(transform(image)[None]).softmax(1)[0].topk(3)
        top = repmaf.predict(artifact, "photo.png").predictions[0].top
        assert [labels.index(score.label) for score in top] == expected.indices.tolist()
        assert [score.probability for score in top] == pytest.approx(
            expected.values.tolist(), abs=1e-5
        )


@pytest.mark.slow
def test_fine_tuned_checkpoint_exports_without_options(color_dataset, tmp_path):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet", num_classes=7).state_dict(), tmp_path / "a.pth")
    options = {"model": "timm:test_resnet", "input_size": (32, 32), "epochs": 6, "batch": 8}
    run = repmaf.train(color_dataset, tmp_path / "run", init=tmp_path / "a.pth", **options)
    assert run.test_top1 > 90
    report = repmaf.verify(repmaf.export(run.best).path, checkpoint=run.best, data=color_dataset)
    assert report.accuracy.artifact_top1 == run.test_top1
    assert repmaf.inspect(report.artifact).labels == LABELS
    assert (
        repmaf.train(color_dataset, tmp_path / "run", resume=True, epochs=7).history[-1].epoch == 7
    )
    with pytest.raises(repmaf.InputError, match="only repmaf's own"):
        repmaf.compress(run.best, color_dataset)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("resnet_18", "Did you mean resnet18"), ("resnet18.a9", "Choose from: resnet18.a1_in1k")],
)
def test_unknown_timm_name_suggests_alternatives(name, expected):
    with pytest.raises(repmaf.InputError, match=expected):
        repmaf.inspect(model=f"timm:{name}")
