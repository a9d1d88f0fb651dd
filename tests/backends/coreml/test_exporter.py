import json
import shutil
from types import SimpleNamespace

import pytest

import repmaf
from repmaf.backends.artifacts import read_manifest, store_manifest
from repmaf.backends.coreml.artifact import import_coremltools, read_package
from repmaf.backends.registry import RUNTIMES
from repmaf.backends.runtimes import get_default_runtime
from support import ROOT, WITHOUT_TORCH, require_format, run_python


@pytest.fixture(scope="module", autouse=True)
def _require_coreml():
    require_format("coreml")


@pytest.fixture(scope="module")
def package(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("coreml") / "model.mlpackage"
    return repmaf.export(checkpoint, path, format="coreml", input_size=(22, 30)).path


def list_operations(path):
    function = read_package(path).spec.mlProgram.functions["main"]
    return [
        op for op in function.block_specializations[function.opset].operations if op.type != "const"
    ]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_default_package_is_fp16_image_classifier(package):
    description = read_package(package).spec.description
    image = description.input[0].type.imageType
    assert (image.height, image.width, image.colorSpace) == (22, 30, image.RGB)
    assert [output.name for output in description.output] == ["label", "label_probs", "logits"]
    assert description.predictedFeatureName == "label"
    assert "3 classes, FP16" in description.metadata.shortDescription
    assert len({path.stat().st_mode for path in read_files(package)}) == 1
    assert not any(str(ROOT).encode() in content for content in read_files(package).values())


def test_int8_convolutions_have_integer_inputs_and_weights(plain_onnx, split_dataset, tmp_path):
    options = {"format": "coreml", "precision": "int8", "data": split_dataset}
    report = repmaf.export(plain_onnx, tmp_path / "model.mlpackage", **options)
    assert (report.evidence, report.kept_fp32) == (
        RUNTIMES[get_default_runtime("coreml")].evidence,
        (),
    )
    operations = list_operations(report.path)
    producers = {output.name: op for op in operations for output in op.outputs}

    def get_producer(op, name):
        return producers[op.inputs[name].arguments[0].name]

    convolutions = [op for op in operations if op.type == "conv"]
    assert len(convolutions) == 7
    for op in convolutions:
        assert get_producer(get_producer(op, "x"), "input").type == "quantize"
        assert get_producer(op, "weight").type == "constexpr_affine_dequantize"
        assert op.outputs[0].type.tensorType.dataType == import_coremltools().proto.MIL_pb2.FLOAT16
    assert sum(op.type == "quantize" for op in operations) > len(convolutions)
    concat_types = {
        op.outputs[0].type.tensorType.dataType for op in operations if op.type == "concat"
    }
    assert concat_types == {
        import_coremltools().proto.MIL_pb2.FLOAT16
    }  # MIL's concat takes no int8.


def test_package_uses_only_neural_engine_operators(package):
    first, *body, cast, softmax, classify = list_operations(package)
    assert [op.type for op in (first, cast, softmax, classify)] == [
        "cast",
        "cast",
        "softmax",
        "classify",
    ]
    assert {op.type for op in body} == {
        *("add", "concat", "conv", "linear", "max_pool", "mul", "reduce_mean", "relu", "reshape"),
        *("sigmoid", "slice_by_index", "split", "sub", "upsample_nearest_neighbor"),
    }
    outputs = [output.type.tensorType for op in body for output in op.outputs]
    assert {output.dataType for output in outputs} == {import_coremltools().proto.MIL_pb2.FLOAT16}
    assert max(output.rank for output in outputs) == 4


def test_tensor_input_has_enumerated_batch_sizes(cli, plain_onnx, tmp_path):
    result = cli("export", "coreml", plain_onnx, "-o", tmp_path / "m.mlpackage", "--batch", "8,3")
    shapes = read_package(tmp_path / "m.mlpackage").spec.description.input[0].type.multiArrayType
    assert [shape.shape[0] for shape in shapes.enumeratedShapes.shapes] == [1, 3, 8]
    assert "Batch sizes   1, 3, 8" in result.out


def test_interpreter_is_labeled_and_never_timed(cli, package, image_directory):
    before = read_files(package)
    result = cli("verify", package, "--runtime", "mil")
    assert (result.code, "reference interpreter, not Core ML" in result.out) == (0, True)
    assert "Run on" not in result.out
    assert "interpreter" in cli("predict", package, image_directory, "--runtime", "mil").err
    assert cli("bench", package, "--runtime", "mil").code == 2
    assert cli("verify", package, "--json", package / "Manifest.json").code == 2
    assert read_files(package) == before


def test_verify_rejects_one_changed_weight(cli, package, tmp_path):
    changed = shutil.copytree(package, tmp_path / "changed.mlpackage")
    path = read_package(changed).weights_directory / "weight.bin"
    content = bytearray(path.read_bytes())
    content[-2] ^= 1  # The smallest possible change.
    path.write_bytes(content)
    result = cli("verify", changed, "--json", "-")
    assert (result.code, "not those that were exported" in result.err) == (1, True)
    assert json.loads(result.out)["passed"] is False


def test_verify_rejects_changed_labels(cli, package, tmp_path):
    changed = shutil.copytree(package, tmp_path / "changed.mlpackage")
    path = changed / "Data/com.apple.CoreML/model.mlmodel"
    path.write_bytes(path.read_bytes().replace(b"\x05green", b"\x05olive"))
    store_manifest(changed, read_manifest(changed))  # So that the hashes match.
    result = cli("verify", changed)
    assert (
        result.code,
        "don't match the softmax of its logits" in " ".join(result.err.split()),
    ) == (1, True)


def test_conversion_fault_reports_block_and_keeps_existing_package(
    cli, plain_onnx, package, tmp_path, monkeypatch
):
    from repmaf.backends.coreml.operator_mapping import arithmetic

    existing = shutil.copytree(package, tmp_path / "model.mlpackage")
    before = read_files(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("platform.system", lambda: "Linux")  # Only the interpreter traces blocks.
        patch.setitem(arithmetic._DIRECT_OPERATORS, "Add", "sub")
        result = cli("export", "coreml", plain_onnx, "-o", existing)
    assert (result.code, "diverges is stage1.0" in result.err) == (1, True)
    assert read_files(tmp_path) == before
    assert cli("export", "coreml", plain_onnx, "-o", existing).code == 0
    assert (list(tmp_path.iterdir()), repmaf.inspect(existing).input.kind) == ([existing], "tensor")


def test_full_temporary_directory_exits_2_and_reports_its_path(
    cli, plain_onnx, tmp_path, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=4096))
    result = cli("export", "coreml", plain_onnx, "-o", tmp_path / "a.mlpackage")
    assert (result.code, "set TMPDIR" in " ".join(result.err.split())) == (2, True)
    assert not list(tmp_path.iterdir())


def test_native_write_failure_exits_2(cli, plain_onnx, tmp_path, monkeypatch):
    def raise_write_error(*arguments, **options):
        raise RuntimeError("[MIL FileWriter]: Unknown error occurred while writing data")

    monkeypatch.setattr(import_coremltools(), "convert", raise_write_error)
    result = cli("export", "coreml", plain_onnx, "-o", tmp_path / "a.mlpackage")
    assert (result.code, "FileWriter" in result.err) == (2, True)


def test_export_from_onnx_needs_no_torch(plain_onnx, tmp_path):
    process = run_python(
        "-c", WITHOUT_TORCH, "export", "coreml", plain_onnx, "-o", tmp_path / "m.mlpackage"
    )
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--batch", "8"], "Add --input tensor"),
        (["--max-batch", "8"], "support --max-batch 8. List the batch sizes"),
        (["--tune"], "for ONNX"),
        (["-o", "photos.mlpackage"], "is not a package"),
        (["-o", "model.mlmodel"], "must end in .mlpackage"),
        (
            ["--labels", "photos.mlpackage/labels.txt", "-o", "new.mlpackage"],
            "these labels are duplicates: cat",
        ),
    ],
)
def test_export_rejects_unsupported_options(
    cli, checkpoint, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos.mlpackage").mkdir()
    (tmp_path / "photos.mlpackage/labels.txt").write_text("cat\ncat\ndog")
    result = cli("export", "coreml", checkpoint, *options)
    assert (result.code, message in result.err) == (2, True), result.err
    assert len(list(tmp_path.rglob("*"))) == 2


@pytest.mark.parametrize("part", ["model.mlmodel", "weights/weight.bin"])
def test_predict_reports_corrupt_package(cli, package, image_directory, tmp_path, part):
    corrupt = shutil.copytree(package, tmp_path / "corrupt.mlpackage")
    path = corrupt / "Data/com.apple.CoreML" / part
    path.write_bytes(path.read_bytes()[:300])
    result = cli("predict", corrupt, image_directory, "--runtime", "mil")
    assert (result.code, "corrupt" in result.err) == (2, True)
