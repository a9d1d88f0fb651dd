"""A linear model of INT8 latency on this machine, fitted to the timings of small proxy models."""

from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from scipy.optimize import nnls

from repmaf.backends.onnx.session import OrtSession
from repmaf.compression.network_config import Branches, NetworkConfig, PrunedBlockConfig
from repmaf.graph.builder import GraphBuilder, run_cleanup_passes
from repmaf.graph.opset import IR_VERSION, OPSET
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.tensors import INPUT_NAME
from repmaf.models.spec import ARCHITECTURES, Architecture, ModelSpec
from repmaf.quantization.config import QuantizationConfig
from repmaf.quantization.plan import QuantizationPlan, Quantizer
from repmaf.timing.clock import time_interleaved
from repmaf.types import Size

_PROXY_BATCH_SIZE = 4  # Between one image, where operator overhead dominates, and large batches.
_PROXY_INPUT_SIZE = (32, 32)
_TIMING_SECONDS = 1.0
_PROXY_ARCHITECTURE = ARCHITECTURES["repvgg-se"]
# The stem's width, the blocks' width, the first block's branches and the other blocks' branches.
_PROXY_PARAMETERS: list[tuple[int, int, Branches, Branches]] = [
    (16, 16, "fine", "fine"),
    (64, 16, "fine", "fine"),
    (32, 48, "fine", "fine"),
    (32, 96, "fine", "fine"),
    (16, 32, "coarse", "fine"),
    (32, 128, "coarse", "fine"),
    (16, 16, "all", "all"),
    (32, 64, "all", "all"),
]


class LatencyPredictor:
    """A latency model for pruned versions of `spec`. Construction times the proxy models."""

    def __init__(self, spec: ModelSpec, input_size: Size, threads: int) -> None:
        self._architecture = spec.architecture
        self._stem_size = input_size[0] // spec.stem_stride, input_size[1] // spec.stem_stride
        configs = [_build_proxy_config(*parameters) for parameters in _PROXY_PARAMETERS]
        counts = [_count_operations(x, _PROXY_ARCHITECTURE, _PROXY_INPUT_SIZE) for x in configs]
        # Dividing by the latencies makes the fit minimize the relative error.
        features = np.array(counts) / np.c_[_measure_proxy_latencies(configs, threads)]
        # The lower bounds prevent timing noise from reducing an operation's cost to zero.
        minimums = 0.01 / features.max(0)
        excess = nnls(features * minimums, 1 - features @ minimums)[0]
        self._seconds_per_operation = minimums + excess * minimums

    def predict_latency(self, config: NetworkConfig) -> float:
        """Return the predicted INT8 latency of `config`, in seconds per image."""
        counts = _count_operations(config, self._architecture, self._stem_size)
        return float(counts @ self._seconds_per_operation)


def _count_operations(
    config: NetworkConfig, architecture: Architecture, stem_size: Size
) -> NDArray[np.float64]:
    """Count the stem's outputs, multiplications, block outputs, gated outputs and gates."""
    stem, *blocks = config
    stem_pixel_count = stem_size[0] * stem_size[1]
    pixel_count = stem_pixel_count / architecture.stem_pool**2
    input_width = stem.width
    counts = np.array([stem_pixel_count * stem.width, 0, 0, 0, 0], np.float64)
    # The pixel count of the second branch's output, relative to the first's.
    second_branch_ratio = 0.25 if architecture.coarse else 1
    if architecture.block in ("vgg", "repvgg"):
        second_branch_ratio = 0
    for block in blocks:
        has_all_branches = block.branches == "all"
        if block.after_pool:
            pixel_count /= 4
        if block.branches == "coarse":
            pixel_count /= 4
        output_count = pixel_count * block.width
        if has_all_branches:
            output_count *= 1 + second_branch_ratio
        gate_count = 1 if has_all_branches and architecture.attention != "none" else 0
        multiplication_count = 9 * input_width * output_count
        counts += [0, multiplication_count, output_count, gate_count * output_count, gate_count]
        input_width = block.width
    return counts


def _build_proxy_config(
    stem_width: int, width: int, first_branches: Branches, other_branches: Branches
) -> NetworkConfig:
    other_blocks = [PrunedBlockConfig("", width, other_branches)] * 3
    first_block = PrunedBlockConfig("", width, first_branches)
    return PrunedBlockConfig("", stem_width), first_block, *other_blocks


def _measure_proxy_latencies(configs: list[NetworkConfig], threads: int) -> list[float]:
    """Return the median INT8 seconds per image of a proxy model for each of `configs`."""
    shape = _PROXY_BATCH_SIZE, 3, *_PROXY_INPUT_SIZE
    inputs = {INPUT_NAME: np.random.default_rng(0).standard_normal(shape, np.float32)}
    calls = {}
    for config in configs:
        quantizer = Quantizer(_build_proxy_model(config), [inputs], QuantizationConfig(), threads)
        model = serialize_model(quantizer.build_model(QuantizationPlan("plain")))
        calls[config] = partial(OrtSession(model, threads).run, inputs)
    timings = time_interleaved(calls, _TIMING_SECONDS).values()
    return [float(np.median(np.concatenate(rounds))) / _PROXY_BATCH_SIZE for rounds in timings]


def _build_proxy_model(config: NetworkConfig) -> ir.Model:
    """Build a stack of convolutions with random weights and the operation counts of `config`."""
    x = ir.val(INPUT_NAME, ir.DataType.FLOAT, ["batch", 3, *_PROXY_INPUT_SIZE])
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": OPSET}, name="proxy")
    builder = GraphBuilder(graph, "s")
    rng = np.random.default_rng(0)
    add_max_pool = partial(builder.add_op, "MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    input_width = 3
    for index, block in enumerate(config):
        side = 3 if index else 5
        kernel = rng.standard_normal((block.width, input_width, side, side))
        weight = builder.add_weight(f"conv{index}", kernel / side / input_width**0.5)
        if index == 1:
            x = add_max_pool(x)
        if block.branches == "coarse":
            x = add_max_pool(x)
        x = builder.add_op("Conv", x, weight, pads=[side // 2] * 4)
        if block.branches == "all":
            gate = builder.add_op("Sigmoid", builder.add_op("GlobalAveragePool", x))
            x = builder.add_op("Add", builder.add_op("Mul", x, gate), x)
        x = builder.add_op("Relu", x)
        input_width = block.width
    graph.outputs.append(builder.add_op("Flatten", builder.add_op("GlobalAveragePool", x)))
    graph.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
    return run_cleanup_passes(ir.Model(graph, ir_version=IR_VERSION))
