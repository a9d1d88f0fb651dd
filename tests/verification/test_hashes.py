"""A changed weight fails `verify` by its hash, even if the outputs stay within tolerance."""

import shutil

import numpy as np
import onnx
import pytest

import repmaf
from repmaf.backends.artifacts import read_manifest, store_manifest
from repmaf.graph.protos import set_metadata


def copy_artifact(path, directory):
    return shutil.copytree(path.parent, directory / "copy") / path.name


def replace_bytes(path, old, new):
    files = (file for file in path.parent.rglob("*") if file.is_file())
    file = next(file for file in files if old in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(old, new))


def get_head_weight(plain):
    (tensor,) = (x for x in onnx.load(plain).graph.initializer if "head.linear.weight" in x.name)
    return onnx.numpy_helper.to_array(tensor)


@pytest.mark.parametrize("format", ["onnx", "litert", "coreml", "ncnn"])
def test_verify_and_predict_reject_flipped_weight_bit(
    build_artifact, plain_onnx, image_directory, tmp_path, format
):
    path = copy_artifact(build_artifact(format), tmp_path)
    weight = get_head_weight(plain_onnx).tobytes()
    replace_bytes(path, weight, bytes([weight[0] ^ 1]) + weight[1:])
    for command in (repmaf.verify, lambda artifact: repmaf.predict(artifact, image_directory)):
        with pytest.raises(repmaf.RepmafError, match=r"SHA-256 differs|match its manifest"):
            command(path)


def test_verify_rejects_changed_coreml_program_constant(build_artifact, plain_onnx, tmp_path):
    path = copy_artifact(build_artifact("coreml"), tmp_path)
    (bias,) = (x for x in onnx.load(plain_onnx).graph.initializer if "head.linear.bias" in x.name)
    replace_bytes(path, bias.raw_data, bytes([bias.raw_data[0] ^ 1]) + bias.raw_data[1:])
    with pytest.raises(repmaf.ParityError, match="SHA-256 differs"):
        repmaf.verify(path)


def test_export_rejects_corrupt_onnx_source(build_artifact, plain_onnx, tmp_path):
    path = copy_artifact(build_artifact("onnx"), tmp_path)
    weight = get_head_weight(plain_onnx).tobytes()
    replace_bytes(path, weight, bytes([weight[0] ^ 1]) + weight[1:])
    with pytest.raises(repmaf.ParityError, match="SHA-256 differs"):
        repmaf.export(path, precision="fp16")


def test_verify_accepts_added_onnx_metadata(plain_onnx, tmp_path):
    model = onnx.load(plain_onnx)
    set_metadata(model, "author", "another tool")
    onnx.save(model, tmp_path / "a.onnx")
    assert repmaf.verify(tmp_path / "a.onnx").passed


@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_verify_requires_exact_int8_outputs_on_export_runtime(
    build_artifact, plain_onnx, tmp_path, format
):
    path = copy_artifact(build_artifact(format, "int8"), tmp_path)
    weight = get_head_weight(plain_onnx)
    parity = repmaf.verify(path).parity
    manifest = read_manifest(path)
    assert (parity.error, parity.tolerance) == (0, 1e-5)

    replace_bytes(path, weight.tobytes(), (weight * np.float32(1.002)).tobytes())
    store_manifest(path, manifest)
    with pytest.raises(repmaf.ParityError, match="differs from its stored outputs"):
        repmaf.verify(path)

    other_cpu = manifest.quantization.copy_with(kernels_sha256="another")
    store_manifest(path, manifest.copy_with(quantization=other_cpu))
    assert repmaf.verify(path).parity.tolerance == manifest.quantization.tolerance <= 0.4
