"""Faults injected into fusion or a lowering must fail both the export and `verify`."""

import copy
import json

import onnx
import onnx_ir as ir
import pytest

import repmaf
from repmaf.backends.onnx.artifact import embed_manifest
from repmaf.exporting.from_checkpoint import trace_checkpoint
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.schema import Lowering
from repmaf.models.network import Network
from repmaf.optimization import lowering, winograd


def drop_branch(block):
    del block.first["point"]


def change_batch_norm_eps(block):
    block.first["dense"].bn.eps = 1e-3


def swap_gates(block):
    block.select_first, block.select_second = block.select_second, block.select_first


@pytest.mark.parametrize(
    ("inject_fault", "block_name"),
    [(drop_branch, "stage1.0"), (change_batch_norm_eps, "stage2.1"), (swap_gates, "stage2.0")],
)
def test_export_and_verify_name_block_with_fusion_fault(
    cli, checkpoint, tmp_path, monkeypatch, inject_fault, block_name
):
    fuse_network = Network.fuse

    def fuse_with_fault(network, *arguments, **options):
        network = copy.deepcopy(network)
        inject_fault(network.get_submodule(block_name))
        return fuse_network(network, *arguments, **options)

    monkeypatch.setattr(Network, "fuse", fuse_with_fault)
    message = f"first module that diverges is {block_name}."
    output_path = tmp_path / "out.onnx"
    output_path.write_bytes(b"earlier")
    result = cli("export", "onnx", checkpoint, "-o", output_path)
    assert (result.code, message in result.err) == (1, True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]

    source = repmaf.load_checkpoint(checkpoint)
    input_spec = InputSpec(kind="tensor", preprocessing=source.preprocessing)
    proto, manifest, _ = trace_checkpoint(source, input_spec, 1)
    model = ir.from_proto(proto)
    for plan in (Lowering(), lowering.build_uniform_lowering(model, "winograd4", chunk=2)):
        faulty_model = ir.to_proto(lowering.lower_model(model, plan, manifest.reference.blocks))
        embed_manifest(faulty_model, manifest.copy_with(lowering=plan))
        onnx.save(faulty_model, output_path)
        for options in ([], ["--checkpoint", checkpoint]):
            result = cli("verify", output_path, "--json", "-", *options)
            assert (result.code, message in result.err) == (1, True)
            assert json.loads(result.out)["passed"] is False


def test_export_fails_on_lowering_fault(cli, plain_onnx, tmp_path, monkeypatch):
    def convolve_with_flipped_kernel(builder, tensor, weight, *arguments):
        if weight.shape[:2] == (32, 32):
            weight = builder.add_constant(weight.const_value.numpy()[..., ::-1])
        return winograd.convolve_2d(builder, tensor, weight, *arguments)

    monkeypatch.setattr(lowering, "convolve_2d", convolve_with_flipped_kernel)
    result = cli(
        "export", "onnx", plain_onnx, "-o", tmp_path / "out.onnx", "--lowering", "winograd4"
    )
    assert (result.code, "diverges is stage2.1" in result.err) == (1, True)
    assert list(tmp_path.iterdir()) == []
