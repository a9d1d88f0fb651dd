"""ONNX files of other exporters as the source of `export`, `tune`, `bench` and `verify`."""

import os
from dataclasses import replace

import numpy as np
import onnx
import pytest
import timm
import torch

import repmaf
from onnx_sources import BRANCHES, HEAD, STEM, build_model, run_model, write_model
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.registry import BACKENDS
from repmaf.fusion import algebra
from repmaf.graph.opset import IR_VERSION, OPSET
from repmaf.graph.protos import count_operators
from support import (
    LABELS,
    NO_FOOTPRINT,
    PREPROCESSING,
    WITHOUT_TORCH,
    build_tiny_network,
    generate_noise,
    mark_slow_cases,
    randomize_batch_norms,
    require_format,
    run_python,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)  # The TorchScript exporter.

CLASSIFIER = STEM + BRANCHES + HEAD
FEATURES = "float[N,C,H,W] y"
SINGLE_IMAGE = "float[1,3,12,10] x"
SYMBOLIC_IMAGE = "float[N,3,H,W] x"
IMAGES = generate_noise(3, 3, 12, 10)
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 12, 10, 3), np.uint8)
NORMALIZATION = {"mean": PREPROCESSING.mean, "std": PREPROCESSING.std}
DETECTOR = STEM + "h = Conv(r, boxes)\n o = Reshape(h, rows)\n g = Sigmoid(o)\n y = Mul(g, extent)"
DETECTOR_CONSTANTS = {
    "boxes": (6, 4, 1, 1),
    "rows": np.array([1, 6, -1]),
    "extent": np.array([[10], [12], [4], [4], [1], [1]], np.float32),
}
CONDITIONAL = """
    m = ReduceMean<keepdims=0>(x)
    c = Greater(m, limit)
    y = If(c) <
        then_branch = first() => (float[] u) {u = Neg(x)},
        else_branch = second() => (float[] v) {v = Abs(x)}
    >
"""
EMPTY_SELECTION = """
    g = Greater(x, limit)
    n = NonZero(g)
    i = Transpose(n)
    v = GatherND(x, i)
    z = Sub(x, x)
    y = ScatterND(z, i, v)
"""


def export_and_compare_outputs(source, *arrays, **options):
    """Export `source`, and compare the result with it on `arrays`, one sample at a time."""
    report = repmaf.export(source, threads=1, **options)
    arrays = arrays or (IMAGES,)
    samples = [run_model(source, *(x[i : i + 1] for x in arrays)) for i in range(len(arrays[0]))]
    expected = map(np.concatenate, zip(*samples, strict=True))
    for actual, values in zip(run_model(report.path, *arrays), expected, strict=True):
        np.testing.assert_allclose(actual, values, rtol=0, atol=1e-5 * np.abs(values).max())
    model = onnx.load(report.path)
    assert model.ir_version == IR_VERSION
    assert [(x.domain, x.version) for x in model.opset_import] == [("", OPSET)]
    return report


def write_torch_model(module, path, size, **options):
    torch.onnx.export(module, (torch.zeros(1, 3, *size),), path, verbose=False, **options)
    return path


@pytest.fixture(scope="module")
def network_onnx(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "network.onnx"
    return write_torch_model(build_tiny_network("repvgg"), path, PREPROCESSING.size, dynamo=False)


@pytest.mark.parametrize("opset", [9, 11, 13, 18, 21, 23])
def test_export_fuses_branches_at_any_opset(tmp_path, opset):
    body = CLASSIFIER.replace("(f, fc)", "(f, fc, shift)")
    source = write_model(tmp_path, body, opset=opset, shift=(3,))
    content = source.read_bytes()
    report = export_and_compare_outputs(source)
    assert (report.fusion.convolutions_before, report.convolutions) == (3, 2)
    assert report.parity.reference.startswith("the source ONNX file on ONNX Runtime")
    assert (report.path.name, source.read_bytes()) == ("model.fp32.onnx", content)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(("name", "convolution_count"), [("repvgg_a0", 22), ("mobileone_s0", 43)])
def test_export_fuses_timm_model(tmp_path, name, convolution_count, dynamo):
    module = randomize_batch_norms(timm.create_model(name))
    source = write_torch_model(module, tmp_path / "model.onnx", (64, 64), dynamo=dynamo)
    report = repmaf.export(source)
    assert (report.convolutions, str(report.batches)) == (convolution_count, "any")
    assert report.fusion.unfused == {}


def test_export_of_dynamo_file_has_no_paths_and_no_external_data(tmp_path):
    module = build_tiny_network("repvgg")
    source = write_torch_model(module, tmp_path / "model.onnx", PREPROCESSING.size, dynamo=True)
    assert b"site-packages" in source.read_bytes()
    report = export_and_compare_outputs(source, generate_noise(3, 3, *PREPROCESSING.size))
    assert report.convolutions == repmaf.fuse(module)[1].convolutions_after
    content = report.path.read_bytes()
    assert [
        x for x in (b"site-packages", b".py", b".onnx.data", bytes(tmp_path)) if x in content
    ] == []


def test_export_rejects_fusion_fault_and_names_first_diverging_value(tmp_path, monkeypatch):
    add_kernels = algebra.add_kernels

    def add_kernels_with_fault(*arguments):
        kernel = add_kernels(*arguments)
        return replace(kernel, weight=kernel.weight.flip(3))

    monkeypatch.setattr(algebra, "add_kernels", add_kernels_with_fault)
    with pytest.raises(repmaf.ParityError, match=r"the source ONNX file.*diverges is .*value c3"):
        repmaf.export(write_model(tmp_path, CLASSIFIER))
    assert [x.name for x in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, 'y = Upsample<mode="linear">(r, scales)'),
        (10, "y = Resize(r, scales)"),
        (11, "y = Softmax<axis=1>(r)"),
        (11, 'y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(r, k3)'),
        (13, 'y = MaxPool<auto_pad="SAME_LOWER", kernel_shape=[2,3]>(r)'),
        (19, "y = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(r)"),
        (20, "y = Gelu(s)"),
        (21, "y = GroupNormalization<num_groups=2>(r, gamma, b)"),
        (22, "y = MaxPool<kernel_shape=[2,2], strides=[3,3], pads=[1,1,1,1], ceil_mode=1>(r)"),
        (17, "c = Constant<value=float {2.0}>()\n i = Identity(r)\n y = Pow(i, c)"),
        (17, "y = custom.Gate(s)"),
    ],
)
def test_export_converts_operator_to_pinned_opset(tmp_path, opset, body):
    function = (
        '<domain: "custom", opset_import: ["": 17]> Gate(u) => (v) {g = Tanh(u) v = Mul(u, g)}'
    )
    source = write_model(
        tmp_path,
        STEM + body,
        outputs=FEATURES,
        opset=opset,
        functions=function if "Gate" in body else "",
        scales=np.array([1, 1, 2, 3], np.float32),
    )
    assert str(export_and_compare_outputs(source).batches) == "any"


def test_export_accepts_initializers_as_inputs_and_any_names(tmp_path):
    model = build_model(STEM + "y = Neg(r)\n z = Abs(s)", outputs=f"{FEATURES}, float[N,4,H,W] z")
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims)
        for x in model.graph.initializer
    )
    names = {"x": "serving/image:0", "y": "495", "z": "head/out:1", "s": "input", "b": "output495"}
    for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        value.name = names.get(value.name, value.name)
    for values in (x for node in model.graph.node for x in (node.input, node.output)):
        values[:] = [names.get(name, name) for name in values]
    onnx.save(model, source := tmp_path / "model.onnx")
    report = export_and_compare_outputs(source)
    assert [x.name for x in report.outputs] == ["output495", "head_out_1"]
    assert "serving/image:0 is now input" in report.notes[0]
    report = repmaf.export(source, outputs=["head/out:1=mask"])
    assert [x.name for x in report.outputs] == ["mask"]
    assert repmaf.verify(report.path, checkpoint=source).passed


@pytest.mark.parametrize(("batch_size", "declared"), [(1, "1"), (1, "N"), (4, "4")])
def test_export_makes_fixed_batch_dynamic(tmp_path, batch_size, declared):
    body = "u = Resize(r, , , sizes)\n v = Reshape(u, rows)\n y = Concat<axis=2>(token, v)"
    source = write_model(
        tmp_path,
        STEM + body,
        f"float[{declared},3,12,10] x",
        f"float[{declared},4,31] y",
        sizes=np.array([batch_size, 4, 6, 5]),
        rows=np.array([batch_size, 4, -1]),
        token=np.ones((batch_size, 4, 1), np.float32),
    )
    report = repmaf.export(source)
    assert (str(report.batches), list(report.parity.batch_errors)) == ("any", [1, 2, 7])
    images = generate_noise(batch_size, 3, 12, 10)
    (actual,) = run_model(report.path, np.concatenate([images, images]))
    np.testing.assert_allclose(actual[batch_size:], run_model(source, images)[0], atol=1e-5)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_export_follows_batch_axis_through_sequence_first_attention(tmp_path, batch_size):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module = torch.nn.Sequential(layer).eval()
    source = tmp_path / "model.onnx"
    torch.onnx.export(module, (torch.zeros(batch_size, 5, 8),), source, dynamo=False)
    report = repmaf.export(source)
    tokens = generate_noise(4, 5, 8)
    expected = module(torch.from_numpy(tokens)).detach()
    np.testing.assert_allclose(run_model(report.path, tokens)[0], expected, atol=1e-5)


@pytest.mark.parametrize("declared", ["1", "N"])
def test_export_keeps_batch_size_1_if_graph_mixes_samples(tmp_path, declared):
    body = STEM + "m = ReduceMean(r)\n y = Sub(r, m)"
    source = write_model(tmp_path, body, f"float[{declared},3,12,10] x", FEATURES)
    for precision in ("fp32", "fp16"):
        report = repmaf.export(source, precision=precision)
        assert (str(report.batches), list(report.parity.batch_errors)) == ("1", [1])
        assert "batch size of 1" in report.notes[-1]
        assert repmaf.verify(report.path).passed
    with pytest.raises(repmaf.InputError, match="only for a batch size of 1"):
        repmaf.tune(source, batch=8)


def test_export_sets_symbolic_size_or_keeps_it_dynamic(tmp_path):
    source = write_model(tmp_path, STEM + BRANCHES + "y = Neg(a)", SYMBOLIC_IMAGE, FEATURES)
    report = export_and_compare_outputs(source, input_size=(12, 10))
    assert report.input.dynamic_size is None
    images = generate_noise(2, 3, 21, 6)
    report = export_and_compare_outputs(source, images, input_size=(12, 10), dynamic_size=True)
    assert (report.convolutions, len(report.parity.size_errors)) == (2, 2)
    assert len(repmaf.verify(report.path, checkpoint=source).parity.size_errors) == 2


def test_dynamic_size_records_multiple_that_graph_requires(tmp_path):
    body = STEM + "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)\n u = Resize(p, , scales)\n"
    scales = np.array([1, 1, 2, 2], np.float32)
    source = write_model(tmp_path, f"{body} y = Add(u, r)", SYMBOLIC_IMAGE, FEATURES, scales=scales)
    report = repmaf.export(source, input_size=(12, 8), dynamic_size=True)
    assert report.input.dynamic_size.multiple == 2


def test_export_accepts_several_inputs(tmp_path):
    body = STEM + "c = Cast<to=1>(mask)\n y = Mul(r, c)"
    source = write_model(tmp_path, body, f"{SINGLE_IMAGE}, uint8[1,1,12,10] mask", FEATURES)
    report = export_and_compare_outputs(source, IMAGES[:2], PIXELS[:, None, ..., 0].copy())
    assert [(x.name, x.dtype) for x in report.input.tensors] == [
        ("input0", "float32"),
        ("input1", "uint8"),
    ]


def test_export_converts_nhwc_input_to_nchw(tmp_path):
    body = "x = Transpose<perm=[0,3,1,2]>(image)\n" + CLASSIFIER
    source = write_model(tmp_path, body, "float[N,12,10,3] image")
    report = repmaf.export(source)
    assert "float32 NHWC" in report.notes[-1]
    expected = run_model(source, IMAGES.transpose(0, 2, 3, 1).copy())
    np.testing.assert_allclose(run_model(report.path, IMAGES), expected, rtol=1e-5)


def test_export_keeps_uint8_image_input(tmp_path):
    body = "u = Transpose<perm=[0,3,1,2]>(image)\n c = Cast<to=1>(u)\n x = Div(c, peak)\n"
    source = write_model(
        tmp_path, body + CLASSIFIER, "uint8[1,12,10,3] image", peak=np.float32(255)
    )
    assert export_and_compare_outputs(source, PIXELS).input.kind == "image"
    with pytest.raises(repmaf.InputError, match="normalizes them itself"):
        repmaf.export(source, **NORMALIZATION)


def test_export_adds_image_input_with_given_normalization(tmp_path):
    source = write_model(tmp_path, CLASSIFIER)
    report = repmaf.export(source, input="image", **NORMALIZATION)
    expected = run_model(source, PREPROCESSING.normalize_pixels(PIXELS))
    np.testing.assert_allclose(run_model(report.path, PIXELS), expected, rtol=1e-5)


def test_export_allows_near_ties_in_integer_outputs(tmp_path):
    body = STEM + BRANCHES + "y = ArgMax<axis=1, keepdims=0>(t)\n v, z = TopK<axis=1>(t, count)"
    outputs = "int64[N,12,10] y, int64[N,2,12,10] z"
    source = write_model(tmp_path, body, outputs=outputs, count=np.array([2]))
    fp32, fp16 = (repmaf.export(source, task="segment", precision=x) for x in ("fp32", "fp16"))
    assert 0 < fp32.parity.tied_fraction < 0.05 < fp16.parity.tied_fraction < 1


@pytest.mark.parametrize(
    ("names", "expected"),
    [("{0: 'cat', 1: 'dog'}", ("cat", "dog")), ("{0: 'cat'}", ("0", "1")), ("cat(", ("0", "1"))],
)
def test_export_uses_class_names_in_metadata_if_they_match(tmp_path, names, expected):
    model = build_model(DETECTOR, SINGLE_IMAGE, "float[1,6,120] y", **DETECTOR_CONSTANTS)
    onnx.helper.set_model_props(model, {"names": names})
    onnx.save(model, source := tmp_path / "model.onnx")
    assert read_manifest(repmaf.export(source, task="detect").path).labels == expected


def test_export_appends_nms_to_detector(tmp_path):
    source = write_model(tmp_path, DETECTOR, SINGLE_IMAGE, "float[1,6,120] y", **DETECTOR_CONSTANTS)
    report = repmaf.export(source, task="detect", nms=5)
    assert [(x.name, x.shape) for x in report.outputs] == [
        ("detections", (5, 6)),
        ("candidates", (120, 5)),
    ]
    assert (str(report.batches), report.input.preprocessing.fill) == ("any", 114)
    best_scores = run_model(report.path, IMAGES[:1])[0][0, :, 4]
    assert best_scores[0] == pytest.approx(run_model(source, IMAGES[:1])[0][0, 4:].max())
    assert b"site-packages" not in report.path.read_bytes()
    assert repmaf.verify(report.path, checkpoint=source).passed


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"body": "y = custom.Warp(x)"}, [], "outside the ONNX standard: custom::Warp"),
        ({"body": "y = Relu(x)", "opset": 8}, [], "has opset 8"),
        ({"body": "y = Warp(x)"}, [], "Warp"),
        ({"body": "h = Cast<to=10>(x)\n g = Relu(h)\n y = Cast<to=1>(g)"}, [], "--precision fp16"),
        ({"body": "q, s, z = DynamicQuantizeLinear(x)\n y = Cast<to=1>(q)"}, [], "quantized"),
        ({"body": "i = NonZero(x)\n y = Cast<to=1>(i)"}, [], "--task detect --nms"),
        ({"body": EMPTY_SELECTION, "limit": np.float32(9)}, [], "same outputs for every probe"),
        ({"body": "y = ReduceMean<axes=[0], keepdims=0>(x)"}, [], "must have the batch first"),
        ({"body": "n = Neg(x)\n y = Log(n)"}, [], "returns NaN"),
        ({"body": 'y = Pad<mode="wrap">(x, pads)', "opset": 19}, [], "no equivalent in opset 18"),
        (
            {"body": "m = ReduceMean(x)\n y = Sub(x, m)", "inputs": "float[4,3,8,8] x"},
            [],
            "size of 4",
        ),
        ({"body": CONDITIONAL, "limit": np.float32(0.5)}, ["--precision", "fp16"], "control flow"),
        ({"inputs": "float[100000000,3,64,64] x"}, [], "exceeds the limit"),
        ({"inputs": SYMBOLIC_IMAGE}, [], "--input-size HxW"),
        ({"inputs": "float[N,C,8,8] x"}, [], "may be symbolic"),
        ({"inputs": "float[N,3,8,8] x, float threshold"}, [], "with the batch first"),
        ({"inputs": "float[N,3,8,8] x, string[N] text"}, [], "input text"),
        ({}, ["--input-size", "32x32"], "fixed input shape"),
        ({}, ["--dynamic-size"], "fixed height and width"),
        ({}, ["--input", "image"], "doesn't record the normalization"),
        ({}, ["--task", "classify"], "needs a model that returns one row of logits"),
        ({}, ["--outputs", "boxes"], "the model's outputs are: y"),
        ({}, ["--weights", "ema"], "is for a PyTorch checkpoint"),
        ({}, ["-o", "model.onnx"], "is an input"),
    ],
)
def test_export_rejects_unsupported_source(cli, tmp_path, monkeypatch, model, options, message):
    monkeypatch.chdir(tmp_path)
    defaults = {"body": "y = Relu(x)", "outputs": "float[] y", "pads": np.array([0, 0, 1, 1] * 2)}
    source = write_model(tmp_path, **defaults | model)
    content = source.read_bytes()
    result = cli("export", "onnx", source, *options)
    assert (result.code, message in " ".join(result.err.split())) == (2, True), result.err
    assert (list(tmp_path.iterdir()), source.read_bytes()) == ([source], content)


def test_export_rejects_truncated_file(tmp_path):
    source = write_model(tmp_path, CLASSIFIER)
    content = source.read_bytes()
    for length in (1, 2, len(content) // 2, len(content) - 20):
        source.write_bytes(content[:length])
        with pytest.raises(repmaf.InputError, match="truncated"):
            repmaf.export(source)


def test_export_of_corrupt_file_raises_only_repmaf_errors(tmp_path, capfd):
    source = write_model(tmp_path, f"{STEM} a = Conv(r, k1)\n {HEAD}", opset=13)
    content = source.read_bytes()
    generator = np.random.default_rng(0)
    offsets = [*range(200), *range(len(content) - 100, len(content))]  # Not those of the weights.
    rejected_count = 0
    for offset in generator.choice(offsets, int(os.environ.get("REPMAF_FUZZ_EXAMPLES", 100))):
        byte = generator.choice([0, 1, 7, 255, content[offset] ^ 1, content[offset] ^ 32])
        source.write_bytes(content[:offset] + bytes([byte]) + content[offset + 1 :])
        try:
            repmaf.export(source, threads=1)
        except repmaf.InputError:
            rejected_count += 1
    assert rejected_count
    assert capfd.readouterr().err == ""


def test_export_keeps_batch_size_1_for_constant_output(tmp_path):
    outputs = f"{FEATURES}, float[1,4] z"
    source = write_model(tmp_path, "y = Neg(x)\n z = Identity(k)", SINGLE_IMAGE, outputs, k=(1, 4))
    assert str(repmaf.export(source).batches) == "1"


def test_export_reads_external_data_only_inside_model_directory(tmp_path):
    source = tmp_path / "model/model.onnx"
    source.parent.mkdir()
    storage = {"save_as_external_data": True, "location": "weights.onnx", "size_threshold": 0}
    onnx.save(build_model(CLASSIFIER), source, **storage)
    weights = source.with_name("weights.onnx")
    export_and_compare_outputs(source)
    with pytest.raises(repmaf.InputError, match="is an input"):
        repmaf.export(source, weights)
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(repmaf.InputError, match="can't read the external data"):
        repmaf.export(source)
    weights.rename(tmp_path / weights.name)
    with pytest.raises(repmaf.InputError, match=r"weights.onnx: No such file"):
        repmaf.export(source)
    source.write_bytes(source.read_bytes().replace(b"weights.onnx", b"../weig.onnx"))
    with pytest.raises(repmaf.InputError, match="outside its directory"):
        repmaf.export(source)


@pytest.mark.parametrize(
    ("command", "variant"),
    [("export onnx", "fp32"), pytest.param("tune", "tuned", marks=pytest.mark.slow)],
)
def test_command_works_without_torch_and_reports_unfused_branches(tmp_path, command, variant):
    result = run_python("-c", WITHOUT_TORCH, *command.split(), write_model(tmp_path, CLASSIFIER))
    assert result.returncode == 0, result.stderr
    assert "PyTorch is not installed" in " ".join(result.stdout.split())
    assert repmaf.verify(tmp_path / f"model.{variant}.onnx").passed


def test_export_does_not_import_torch_if_nothing_is_fusable(tmp_path):
    source = write_model(tmp_path, f"{STEM} a = Conv(r, k1)\n {HEAD}")
    program = "import sys, repmaf; repmaf.export(sys.argv[1]); print('torch' in sys.modules)"
    assert run_python("-c", program, source).stdout == "False\n"


@pytest.mark.parametrize("format", mark_slow_cases(BACKENDS, "onnx", "ncnn"))
def test_export_converts_source_to_each_format_and_precision(
    network_onnx, split_dataset, tmp_path, format
):
    require_format(format)
    backend = BACKENDS[format]
    (tmp_path / "labels.txt").write_text("\n".join(LABELS))
    for precision in backend.precisions:
        report = repmaf.export(
            network_onnx,
            tmp_path / f"{precision}{backend.suffixes[0]}",
            format=format,
            precision=precision,
            labels=tmp_path / "labels.txt",
            data=split_dataset if precision == "int8" else None,
            **NORMALIZATION,
        )
        assert report.parity.passed
        assert report.convolutions < report.fusion.convolutions_before
        assert read_manifest(report.path).labels == LABELS


def test_verify_compares_artifact_with_source_file(network_onnx, image_directory, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("\n".join(LABELS))
    path = repmaf.export(network_onnx, tmp_path / "a.onnx", labels=labels, **NORMALIZATION).path
    report = repmaf.verify(path, checkpoint=network_onnx, data=image_directory)
    assert (report.accuracy.agreement, report.notes) == (100, ())
    half = repmaf.export(path, precision="fp16").path
    assert repmaf.verify(half, checkpoint=path).notes == ()
    other = write_torch_model(
        build_tiny_network("repvgg", seed=1), tmp_path / "b.onnx", PREPROCESSING.size, dynamo=False
    )
    with pytest.raises(repmaf.ParityError, match="differs from the source ONNX file"):
        repmaf.verify(path, checkpoint=other)
    with pytest.raises(repmaf.InputError, match="fixed input shape"):
        repmaf.verify(path, checkpoint=write_model(tmp_path, CLASSIFIER))


def test_bench_compares_export_with_unfused_source_file(network_onnx, image_directory, monkeypatch):
    convolution_counts = []

    def record_convolution_count(job):
        convolution_counts.append(count_operators(onnx.load(job.path))["Conv"])
        return NO_FOOTPRINT

    monkeypatch.setattr("repmaf.benchmarking.runner.measure_footprint", record_convolution_count)
    options = {"compare": True, "batch": 2, "seconds": 0.01, "task": "embed", **NORMALIZATION}
    report = repmaf.bench(network_onnx, data=image_directory, **options)
    plain, stock, *_ = report.measurements
    assert (plain.name, stock.name, plain.speedup is None) == ("plain", "stock", False)
    assert plain.scores
    source_count = count_operators(onnx.load(network_onnx))["Conv"]
    assert convolution_counts[0] < convolution_counts[1] == source_count
    assert "one sample at a time" in report.notes[0]


@pytest.mark.slow
def test_bench_quantizes_source_file_with_stock_quantizer(network_onnx, split_dataset, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("\n".join(LABELS))
    options = {"compare": True, "batch": 1, "seconds": 0.01, "labels": labels, **NORMALIZATION}
    report = repmaf.bench(network_onnx, precision="int8", data=split_dataset, **options)
    assert [(x.parity.precision, x.top1) for x in report.measurements[:2]] == [("int8", 100)] * 2


def test_bench_rejects_baseline_that_is_not_comparable(plain_onnx, tmp_path):
    source = write_model(tmp_path, CLASSIFIER, "float[4,3,12,10] x", "float[4,3] y")
    with pytest.raises(repmaf.InputError, match="batch size is fixed at 4"):
        repmaf.bench(source, compare=True)
    with pytest.raises(repmaf.InputError, match="repmaf's own export"):
        repmaf.bench(plain_onnx, checkpoint=plain_onnx, compare=True)
    with pytest.raises(repmaf.InputError, match="runs a PyTorch checkpoint"):
        repmaf.bench(source, runtime="torch")
