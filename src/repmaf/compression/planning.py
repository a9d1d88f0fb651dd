"""Selection of a pruned configuration for a target latency.

Widths are proportional to the square roots of the source network's, because its wide blocks are the
most redundant. Branches and blocks are selected by pruning to several topologies at the same
latency. The KL divergence directly after pruning favors topologies that train poorly afterward,
such as those that downsample in the first block. Therefore few alternatives are tried, and each
must reduce the divergence by a margin.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from repmaf.compression.network_config import NetworkConfig
from repmaf.compression.pruning import Pruner
from repmaf.models.network import Network

CHANNEL_MULTIPLE = 16  # The vector width of the integer kernels.
_DOWNSAMPLED_WIDTH_FACTOR = 1.4
_FULL_RESOLUTION_BLOCK_FRACTION = 0.4
# An alternative replaces the best plan if the ratio of their KL divergences is below this value.
_MAX_DIVERGENCE_RATIO = 0.85

LatencyFunction = Callable[[NetworkConfig], float]


@dataclass(frozen=True)
class PruningPlan:
    """A topology, its configuration for the target latency, and the resulting pruned network."""

    topology: NetworkConfig  # The blocks and branches, at the source network's widths.
    config: NetworkConfig
    network: Network
    divergence: float


def find_pruning_plan(
    pruner: Pruner, predict_latency: LatencyFunction, target_latency: float, deadline: float
) -> PruningPlan:
    """Return the best plan for `target_latency`. No alternative is tried after `deadline`."""

    def build_plan(topology: NetworkConfig) -> PruningPlan:
        config = _reduce_widths(topology, predict_latency, target_latency)
        return PruningPlan(topology, config, *pruner.prune_to_config(config))

    def select_lower_cost_plan(plan: PruningPlan, topology: NetworkConfig) -> PruningPlan:
        if time.monotonic() >= deadline:
            return plan
        candidate = build_plan(topology)
        # Latency affects the comparison only if a plan exceeds `target_latency`.
        candidate_cost = max(predict_latency(candidate.config), target_latency)
        plan_cost = max(predict_latency(plan.config), target_latency)
        max_divergence = _MAX_DIVERGENCE_RATIO * plan.divergence
        is_better = (candidate_cost, candidate.divergence) < (plan_cost, max_divergence)
        return candidate if is_better else plan

    is_light_pruning = target_latency > predict_latency(pruner.config) / 3
    preferred, *alternatives = _list_topologies(pruner.config, is_light_pruning)
    best = build_plan(preferred)
    for topology in alternatives:
        best = select_lower_cost_plan(best, topology)
    for block in best.topology[-2:0:-1]:
        if not block.after_pool:
            best = select_lower_cost_plan(best, _remove_block(best.topology, block.source))
    return best


def _list_topologies(config: NetworkConfig, is_light_pruning: bool) -> list[NetworkConfig]:
    """List the variants of `config`, with the most preferred first.

    They have all branches or one branch per block, with or without downsampling.
    """
    stem, *blocks = config
    single_branch = [
        replace(block, branches="fine") if block.branches == "all" else block for block in blocks
    ]
    topologies = [config, (stem, *single_branch)]
    if all(block.branches != "coarse" for block in blocks):
        index = round(_FULL_RESOLUTION_BLOCK_FRACTION * len(blocks))
        tail = replace(single_branch[index], branches="coarse"), *single_branch[index + 1 :]
        topologies += [(stem, *blocks[:index], *tail), (stem, *single_branch[:index], *tail)]
    return list(dict.fromkeys(topologies if is_light_pruning else topologies[::-1]))


def _remove_block(config: NetworkConfig, source_name: str) -> NetworkConfig:
    """Return `config` without the block `source_name`. The next block inherits its downsampling."""
    index = [block.source for block in config].index(source_name)
    removed, successor, *rest = config[index:]
    if removed.branches == "coarse":
        successor = replace(successor, branches="coarse")
    return *config[:index], successor, *rest


def _reduce_widths(
    topology: NetworkConfig, predict_latency: LatencyFunction, target_latency: float
) -> NetworkConfig:
    """Return `topology` with its widths reduced to meet `target_latency`, or to the minimum.

    Each step narrows the block that is widest relative to the square root of its source width.
    """
    relative_widths = []
    is_downsampled = False
    for block in topology:
        is_downsampled |= block.branches == "coarse"
        factor = _DOWNSAMPLED_WIDTH_FACTOR if is_downsampled else 1
        relative_widths.append(math.sqrt(block.width) * factor)
    blocks = list(topology)

    def compute_width_ratio(index: int) -> float:
        return (blocks[index].width - CHANNEL_MULTIPLE / 2) / relative_widths[index]

    while predict_latency(tuple(blocks)) > target_latency:
        reducible = [index for index, block in enumerate(blocks) if block.width > CHANNEL_MULTIPLE]
        if not reducible:
            break
        index = max(reducible, key=compute_width_ratio)
        width = (blocks[index].width - 1) // CHANNEL_MULTIPLE * CHANNEL_MULTIPLE
        blocks[index] = replace(blocks[index], width=width)
    return tuple(blocks)
