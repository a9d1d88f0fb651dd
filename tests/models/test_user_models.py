"""User-defined models in every command."""

import shutil

import numpy as np
import onnx
import pytest
import torch

import own_models
import repmaf
from repmaf.backends.onnx.session import OrtSession
from repmaf.graph.protos import count_operators
from support import (
    LABELS,
    PREPROCESSING,
    generate_noise,
    randomize_batch_norms,
    require_format,
    run_artifact,
)

MODELS_FILE = own_models.__file__
CLASSIFIER, DETECTOR = f"{MODELS_FILE}:Classifier", f"{MODELS_FILE}:Detector"
INPUT_OPTIONS = {"input_size": (24, 20), "mean": PREPROCESSING.mean, "std": PREPROCESSING.std}


def save_random_weights(factory, path):
    torch.manual_seed(0)
    model = randomize_batch_norms(factory())
    torch.save(model.state_dict(), path)
    return model


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "weights.pth"
    (labels := path.with_name("labels.txt")).write_text("\n".join(LABELS))
    model = save_random_weights(own_models.Classifier, path)
    return model, path, repmaf.export(path, model=CLASSIFIER, labels=labels, **INPUT_OPTIONS)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "weights.pth"
    return save_random_weights(own_models.Detector, path), path, repmaf.export(path, model=DETECTOR)


def test_factory_export_is_fused_and_matches_module(classifier):
    model, path, report = classifier
    x = generate_noise(5, 3, 24, 20)
    np.testing.assert_allclose(
        run_artifact(report.path, x), model(torch.tensor(x)).detach(), atol=1e-5
    )
    assert (report.fusion.convolutions_before, report.convolutions) == (10, 6)
    assert repmaf.verify(report.path, checkpoint=path, model=CLASSIFIER, **INPUT_OPTIONS).passed
    assert str(path.parent).encode() not in report.path.read_bytes()
    assert MODELS_FILE.encode() not in report.path.read_bytes()


def test_inspect_lists_fused_modules(cli):
    options = "--model-arg", "classes=7", "--model-arg", "width=4", "--input-size", "8x8"
    options = *options, "--task", "classify"
    output = " ".join(cli("inspect", "--model", CLASSIFIER, *options).out.split())
    assert "Labels 7:" in output
    assert "Fused stem: wide.0, wide.1, point.0, point.1" in output
    assert "non-linearity" not in output  # A sum of two activations is not a fusion candidate.


def test_export_accepts_in_memory_module_with_example(tmp_path):
    model = own_models.Float32Convolution().train()
    x = torch.randn(1, 3, 6, 5)
    report = repmaf.export(model, tmp_path / "model.onnx", example=x)
    np.testing.assert_allclose(run_artifact(report.path, x.numpy()), model(x).detach(), atol=1e-5)
    assert "float32" in report.parity.reference
    assert [str(output) for output in report.outputs] == ["output: float32 [batch, 2, 4, 3]"]


def test_export_preserves_names_and_values_of_multiple_tensors(detector):
    model, path, report = detector
    inputs = {
        "input0": generate_noise(3, 3, 24, 20),
        "input1": np.abs(generate_noise(3, 1, 24, 20)),
    }
    with OrtSession(report.path, 1) as session:
        actual = session.run(inputs)
    for name, expected in model(*map(torch.tensor, inputs.values())).items():
        np.testing.assert_allclose(actual[name], expected.detach(), 1e-3, 1e-3)
    parity = repmaf.verify(report.path, checkpoint=path, model=DETECTOR).parity
    assert list(parity.output_errors) == ["mask", "boxes", "scores"]


@pytest.mark.parametrize("output", ["mask", "scores"])
def test_verify_reports_output_with_one_wrong_value(output, detector, tmp_path):
    graph = onnx.load(detector[2].path)
    (spec,) = (x for x in detector[2].outputs if x.name == output)
    fault = np.zeros(spec.shape, np.float32)
    fault.flat[-7] = 1e-3
    (last,) = (node for node in graph.graph.node if output in node.output)
    last.output[0] = "original"
    graph.graph.initializer.append(onnx.numpy_helper.from_array(fault, "fault"))
    graph.graph.node.append(onnx.helper.make_node("Add", ["original", "fault"], [output]))
    onnx.save(graph, tmp_path / "wrong.onnx")
    with pytest.raises(repmaf.ParityError, match=rf"outputs that differ: {output}\. "):
        repmaf.verify(tmp_path / "wrong.onnx")


@pytest.mark.parametrize("kind", ["classifier", "detector"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.onnx", {"lowering": "winograd4", "chunk": 3}),
        ("a.onnx", {"precision": "fp16"}),
        ("a.mlpackage", {"format": "coreml", "precision": "fp32"}),
        ("a.mlpackage", {"format": "coreml"}),
        ("a.engine", {"format": "tensorrt"}),
    ],
)
def test_user_models_export_to_every_format_and_lowering(kind, name, options, request, tmp_path):
    require_format(options.get("format", "onnx"))
    report = repmaf.export(request.getfixturevalue(kind)[2].path, tmp_path / name, **options)
    assert report.parity.passed
    if "lowering" in options:
        assert count_operators(onnx.load(report.path))["Conv"] == report.convolutions - 2


def test_openvino_verifies_multiple_outputs(detector):
    assert len(repmaf.verify(detector[2].path, runtime="openvino").parity.output_errors) == 3


@pytest.mark.parametrize("name", ["a.onnx", "a.mlpackage", "a.engine"])
def test_user_classifier_exports_to_int8(name, classifier, split_dataset, tmp_path):
    format = {"a.onnx": "onnx", "a.mlpackage": "coreml", "a.engine": "tensorrt"}[name]
    require_format(format)
    options = {"format": format, "precision": "int8", "data": split_dataset, "max_drop": 100}
    report = repmaf.export(classifier[2].path, tmp_path / name, **options)
    assert "stem.wide.0" in report.int8.layers
    assert report.int8.calibrators[report.int8.calibrator] < 1e-4


@pytest.mark.slow
def test_bench_compares_factory_model_with_stock_export(classifier):
    options = {"runtime": "torch", "batch": 2, "seconds": 0.05, "compare": True, **INPUT_OPTIONS}
    measurement, _ = repmaf.bench(classifier[1], factory=CLASSIFIER, **options).measurements
    assert measurement.speedup.value > 0


def test_trained_factory_checkpoint_requires_model_option(color_dataset, tmp_path):
    code = shutil.copy(MODELS_FILE, tmp_path / "net.py")
    options = {"input_size": (12, 12), "epochs": 8}
    run = repmaf.train(
        color_dataset, tmp_path / "run", model=f"{code}:Classifier", batch=16, **options
    )
    assert run.test_top1 > 90
    assert repmaf.load_checkpoint(run.best, model=f"{code}:Classifier").labels == LABELS
    with pytest.raises(repmaf.InputError, match=r"needs the code of net\.py:Classifier"):
        repmaf.export(run.best)
    resumed = repmaf.train(
        color_dataset, tmp_path / "run", model=f"{code}:Classifier", resume=True, epochs=9
    )
    assert resumed.history[-1].epoch == 9
