"""The stock quantizers, and the share of their files' multiplications that is in integers."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import nncf
import onnx_ir as ir
import openvino
from ai_edge_litert.tools import flatbuffer_utils
from subjects import Subject

from repmaf.backends.litert.stock_quantizer import quantize_with_ai_edge
from repmaf.backends.onnx.stock_quantizers import quantize_with_ort
from repmaf.backends.registry import BACKENDS
from repmaf.evaluation.evaluation import Evaluation
from repmaf.manifest.tensors import Tensors, concatenate_batches, iterate_samples
from repmaf.quantization.layers import PRODUCT_OPERATORS, count_multiplications

NNCF_VALIDATION_IMAGES = 512
NNCF_ITERATIONS = 8  # Each returns one group of layers to float.
_LITERT_INT8 = 9


class Peer(NamedTuple):
    """A quantizer's runtime, its FP32 input, its function, and the measure of its result."""

    runtime: str
    build_source: Callable[[Subject], Path]
    quantize: Callable[[Subject, Path, list[Tensors]], Path]
    list_products: Callable[[Path], Iterable[tuple[int, bool]]]  # Multiplications, and if integer.


def quantize_with_accuracy_control(subject: Subject, source: Path, batches: list[Tensors]) -> Path:
    """Run NNCF's accuracy-aware mode, with the limit and the validation set of repmaf's export."""
    images, spec = subject.splits.validation[:NNCF_VALIDATION_IMAGES], subject.builder.input_spec

    def prepare_sample(index: int) -> Tensors:
        return spec.prepare_inputs(images.pixels[index : index + 1])

    def validate_model(model: Any, items: Iterable[int]) -> tuple[float, list[list[Any]]]:
        indices, evaluation = list(items), Evaluation(subject.setup.metric)
        outputs = [{"output": model(prepare_sample(index))[0]} for index in indices]
        evaluation.add_batch(images[indices], concatenate_batches(outputs), None)
        scores = evaluation.accuracy_scores
        return scores[0].value if scores else 0.0, [list(x.values()) for x in outputs]

    samples = [sample for batch in batches for sample in iterate_samples(batch)]
    quantized = nncf.quantize_with_accuracy_control(
        openvino.Core().read_model(source),
        nncf.Dataset(samples),
        nncf.Dataset(list(range(len(images))), prepare_sample),
        validate_model,
        max_drop=subject.export_options["max_drop"],
        subset_size=len(samples),
        advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
            max_num_iterations=NNCF_ITERATIONS, ranking_subset_size=32
        ),
    )
    openvino.save_model(quantized, path := source.with_suffix(".nncf.xml"), compress_to_fp16=False)
    return path


def _list_onnx_products(path: Path) -> Iterable[tuple[int, bool]]:
    model = ir.load(path)
    counts = count_multiplications(model)
    for node in model.graph:
        if node.op_type in PRODUCT_OPERATORS:
            producers = [value.producer() for value in node.inputs[:2]]
            is_integer = all(x and x.op_type == "DequantizeLinear" for x in producers)
            yield counts[node.outputs[0].name], is_integer


def _list_openvino_products(path: Path) -> Iterable[tuple[int, bool]]:
    model = openvino.Core().read_model(path)
    model.reshape([1, *(x.get_length() for x in list(model.input().partial_shape)[1:])])
    for node in model.get_ops():
        if "Convolution" in node.get_type_name() or node.get_type_name() == "MatMul":
            output, weight = node.output(0).shape, node.input_value(1)
            is_integer = weight.get_node().get_type_name() != "Constant"
            yield math.prod(output) * math.prod(weight.shape) // output[1], is_integer


def _list_litert_products(path: Path) -> Iterable[tuple[int, bool]]:
    model = flatbuffer_utils.read_model(str(path))
    tensors = model.subgraphs[0].tensors
    for operator in model.subgraphs[0].operators:
        name = flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)
        if "CONV" in name or name == "FULLY_CONNECTED":
            output, weight = tensors[operator.outputs[0]], tensors[operator.inputs[1]]
            count = math.prod(map(int, (*output.shape[:-1], *weight.shape)))
            yield count, output.type == _LITERT_INT8


PEERS = {
    "ORT quantizer": Peer(
        "ort",
        lambda subject: subject.builder.build_stock_onnx(),
        lambda subject, source, batches: quantize_with_ort(source, batches)[0],
        _list_onnx_products,
    ),
    "NNCF": Peer(
        "openvino",
        lambda subject: subject.builder.build_stock_onnx(),
        quantize_with_accuracy_control,
        _list_openvino_products,
    ),
    "AI Edge Quantizer": Peer(
        "litert",
        lambda subject: subject.builder.build_stock_conversion(BACKENDS["litert"], "fp32"),
        lambda subject, source, batches: quantize_with_ai_edge(source, batches)[0],
        _list_litert_products,
    ),
}
