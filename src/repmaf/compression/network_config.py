"""The configuration of a pruned network: the blocks, channels and branches that it keeps."""

from dataclasses import dataclass
from typing import Literal

from repmaf.models.blocks import get_squeeze_width
from repmaf.models.network import Network
from repmaf.models.spec import ModelSpec, PrunedBlock

Branches = Literal["all", "fine", "coarse"]


@dataclass(frozen=True)
class PrunedBlockConfig:
    """The width and branches of one block of a pruned network."""

    source: str  # The name of the corresponding block in the source network.
    width: int
    branches: Branches = "fine"
    after_pool: bool = False  # Whether a max-pool precedes it, as between stages for large inputs.


NetworkConfig = tuple[PrunedBlockConfig, ...]  # The stem, followed by the blocks.


def get_network_config(network: Network) -> NetworkConfig:
    """Return the configuration of `network` with all of its blocks, channels and branches."""
    pooled_names = {f"stage{number}.0" for number in network.spec.halved}
    blocks = (
        PrunedBlockConfig(name, width, block.branches, name in pooled_names)
        for name, (width, block) in _get_block_specs(network).items()
    )
    return PrunedBlockConfig("stem", network.spec.stem_width), *blocks


def build_pruned_spec(config: NetworkConfig, source: Network) -> ModelSpec:
    """Return the spec of `source` pruned to `config`, with one block per stage."""
    stem, *blocks = config
    source_specs = _get_block_specs(source)
    return source.spec.copy_with(
        stem_width=stem.width,
        widths=[block.width for block in blocks],
        depths=[1] * len(blocks),
        fused=True,
        halved=[number for number, block in enumerate(blocks, 1) if block.after_pool],
        # Attention layers have a low cost, so their hidden units are not pruned.
        pruned=[
            source_specs[block.source][1].copy_with(branches=block.branches) for block in blocks
        ],
    )


def format_network_config(config: NetworkConfig) -> str:
    """Format the widths of `config`, as in "32 | 48* 64 / 96 96".

    "|" follows the stem, "*" marks a block with all its branches, and "/" marks 2x downsampling.
    """
    stem, *blocks = config
    templates = {"all": "{}*", "fine": "{}", "coarse": "/ {}"}
    tokens = []
    for block in blocks:
        if block.after_pool:
            tokens.append("/")
        tokens.append(templates[block.branches].format(block.width))
    return f"{stem.width} | {' '.join(tokens)}"


def describe_network(network: Network) -> str:
    """Return the formatted configuration of `network`."""
    return format_network_config(get_network_config(network))


def _get_block_specs(network: Network) -> dict[str, tuple[int, PrunedBlock]]:
    """Return the width and the spec of each block after the stem, by name."""
    spec = network.spec
    stage_specs = spec.pruned or [
        PrunedBlock(branches="all", hidden=get_squeeze_width(width)) for width in spec.widths
    ]
    stages = zip(spec.widths, stage_specs, spec.depths, strict=True)
    blocks = [(width, stage_spec) for width, stage_spec, depth in stages for _ in range(depth)]
    return dict(zip(network.block_names[1:], blocks, strict=True))
