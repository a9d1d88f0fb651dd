"""Block reconstruction: each block learns to repeat the float block's outputs from its own inputs.

As in BRECQ (Li et al., 2021), a block's inputs come from the quantized blocks before it. The
rounding is learned straight through, since AdaRound's annealing needs thousands of steps a block.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from repmaf.quantization.divergence import compute_relative_noise
from repmaf.quantization.learning.simulator import Activations, QuantizationSimulator
from repmaf.quantization.qdq import LAYER_KEY

_MIN_BLOCK_LAYERS = 3
_MAX_BLOCK_LAYERS = 8  # Beyond this, a block may end where several values are live.
_STEP_COUNT = 64
_LEARNING_RATE = 0.02
_HELD_OUT_BATCHES = 2

OutputLoss = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]  # Takes actual and expected.


class Block(NamedTuple):
    """Consecutive nodes, and the values that are needed after them."""

    nodes: list[ir.Node]
    live_values: list[ir.Value]


def partition_blocks(simulator: QuantizationSimulator) -> list[Block]:
    """Divide the nodes into blocks that end where only one quantized value is live if possible."""
    last_uses = {value: node for node in simulator.nodes for value in node.inputs}
    live, blocks, nodes = [simulator.input], [], []
    for node in simulator.nodes:
        nodes.append(node)
        live = [
            x
            for x in (*live, *node.outputs)
            if x in simulator.outputs or last_uses.get(x, node) is not node
        ]
        layer_count = sum(LAYER_KEY in x.metadata_props for x in nodes)
        min_count = _MIN_BLOCK_LAYERS if len(live) == 1 else _MAX_BLOCK_LAYERS
        is_boundary = node.op_type == "DequantizeLinear" and layer_count >= min_count
        if is_boundary or node is simulator.nodes[-1]:
            blocks.append(Block(nodes, live))
            nodes = []
    return blocks


def reconstruct_blocks(
    simulator: QuantizationSimulator,
    batches: Sequence[Tensor],
    output_loss: OutputLoss,
    first_index: int,
    deadline: float,
) -> Iterator[float]:
    """Reconstruct the blocks from `first_index` on, and yield the completed fraction after each.

    Args:
        simulator: The model, whose parameters are updated.
        batches: The inputs. The first few decide whether a block's update is kept.
        output_loss: The loss of the last block, from its actual and expected outputs.
        first_index: The number of blocks that are already reconstructed.
        deadline: The monotonic time by which to finish. The remaining blocks share the time.
    """
    blocks = partition_blocks(simulator)
    inputs = targets = [{simulator.input: batch} for batch in batches]
    for index, block in enumerate(blocks):
        start = time.monotonic()
        if start > deadline:
            return
        targets = _run_block(simulator, block, targets, is_quantized=False)
        if index >= first_index:
            loss = output_loss if block is blocks[-1] else None
            compute_loss = partial(_compute_block_loss, simulator, block, inputs, targets, loss)
            seconds = (deadline - start) / (len(blocks) - index)
            parameters = simulator.list_parameters(block.nodes)
            _optimize_block(parameters, compute_loss, len(batches), seconds)
            yield (index + 1) / len(blocks)
        inputs = _run_block(simulator, block, inputs, is_quantized=True)


def _compute_block_loss(
    simulator: QuantizationSimulator,
    block: Block,
    inputs: list[Activations],
    targets: list[Activations],
    output_loss: OutputLoss | None,
    index: int,
) -> Tensor:
    """Return the `output_loss` of the batch at `index`, or else the noise of the results."""
    actual = simulator.run_nodes(block.nodes, inputs[index], block.live_values, True)
    results = [x for x in actual if x not in inputs[index] and actual[x].is_floating_point()]
    values = simulator.outputs if output_loss else results
    function = output_loss or partial(compute_relative_noise, torch)
    return function([actual[x] for x in values], [targets[index][x] for x in values])


@torch.no_grad()
def _run_block(
    simulator: QuantizationSimulator, block: Block, batches: list[Activations], is_quantized: bool
) -> list[Activations]:
    return [simulator.run_nodes(block.nodes, x, block.live_values, is_quantized) for x in batches]


def _optimize_block(
    parameters: list[torch.nn.Parameter],
    compute_loss: Callable[[int], Tensor],
    batch_count: int,
    seconds: float,
) -> None:
    """Minimize `compute_loss`, and keep the result only if the held-out batches improve."""
    held_out_count = min(_HELD_OUT_BATCHES, batch_count // 2)
    if not (parameters and held_out_count):
        return

    @torch.no_grad()
    def measure_held_out_loss() -> float:
        return sum(compute_loss(index).item() for index in range(held_out_count))

    start, initial_loss = time.monotonic(), measure_held_out_loss()
    initial_values = [x.detach().clone() for x in parameters]
    optimizer = torch.optim.Adam(parameters, fused=True)
    for step in range(_STEP_COUNT):
        fraction = max(step / _STEP_COUNT, (time.monotonic() - start) / seconds)
        if fraction >= 1 or not initial_loss > 0:
            break
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - fraction)
        loss = compute_loss(held_out_count + step % (batch_count - held_out_count))
        (loss / initial_loss).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
    if not measure_held_out_loss() < initial_loss:
        for parameter, value in zip(parameters, initial_values, strict=True):
            parameter.data.copy_(value)
