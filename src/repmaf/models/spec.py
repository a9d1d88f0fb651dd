"""The specification of a built-in network, and the tables of named architectures."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from repmaf.errors import InputError
from repmaf.types import Size
from repmaf.utils.records import Record, drop_none
from repmaf.utils.text import suggest_close_match

MAX_BLOCKS = 1000
MAX_PARAMETERS = 500_000_000  # In float32, this is the 2 GB limit of one ONNX file.
CUSTOM_ARCHITECTURE = "custom"  # The name of an architecture that is in no table.
Width = Annotated[int, Field(ge=1, le=8192)]
_MAX_SIDE_WITHOUT_DOWNSAMPLING = 45  # The geometric mean of the paper's 32 pixels and 64.
_MAX_STEM_STRIDE = 4  # The stem's 5x5 kernel still covers every pixel.


class Architecture(Record):
    """The block type and its options. Sizes in comments are for a 32x32 image."""

    block: Literal["vgg", "repvgg", "birepvgg", "repmaf", "repmss"]
    attention: Literal["none", "se", "se1", "maf-v1", "maf-v2"] = "none"
    stem_pool: Literal[2, 4] = 2  # The blocks' feature maps are 16x16 or 8x8.
    coarse: bool = False  # The second unit runs at half the resolution of the first.
    shared_unit: bool = False  # Both scales share one unit.
    unit: Literal["repvgg", "qarepvgg", "dbb", "acnet"] = "repvgg"  # A VGG unit has no branches.
    heads: Literal["one", "summed", "projected"] = "one"  # RepTree's parallel units.
    head_dropout: bool = False

    @model_validator(mode="after")
    def _validate_option_combination(self) -> Self:
        if (
            (self.block == "repmaf") != self.attention.startswith("maf")
            or (self.coarse and self.block in ("vgg", "repvgg"))
            or (self.shared_unit and self.block != "birepvgg")
            or (self.block == "repmss" and not (self.coarse and self.attention == "none"))
            or (self.block == "vgg" and self.unit != "repvgg")
            or (self.heads != "one" and self.block != "repvgg")
            or (self.head_dropout and self.heads == "one")
        ):
            raise ValueError(f"a {self.block} block doesn't support this combination: {self}")
        return self


def _build_architecture_table() -> dict[str, Architecture]:
    table = {
        "vgg": Architecture(block="vgg"),
        "vgg-se": Architecture(block="vgg", attention="se"),
        "repvgg": Architecture(block="repvgg"),
        "repvgg-se": Architecture(block="repvgg", attention="se"),
        "repvgg-se1": Architecture(block="repvgg", attention="se1"),
    }
    # The scale settings of the paper's Table 3. A name without a suffix has the setting of Table 1.
    for name, single_scale in (
        ("birepvgg", Architecture(block="birepvgg")),
        ("birepvgg-se", Architecture(block="birepvgg", attention="se")),
        ("repmaf-v1", Architecture(block="repmaf", attention="maf-v1")),
        ("repmaf-v2", Architecture(block="repmaf", attention="maf-v2")),
    ):
        multi_scale = single_scale.copy_with(coarse=True)
        if single_scale.block == "repmaf":
            table |= {name: multi_scale, f"{name}-16-16": single_scale}
        else:
            table |= {name: single_scale, f"{name}-16-8": multi_scale}
        table[f"{name}-8-8"] = single_scale.copy_with(stem_pool=4)
    table["repmss"] = Architecture(block="repmss", coarse=True)
    for name, heads in (("reptree", "summed"), ("reptree-conv", "projected")):
        table[name] = table["repvgg"].copy_with(heads=heads)
        table[f"{name}-dropout"] = table[name].copy_with(head_dropout=True)
    quantization_aware = {
        f"{name}-qa": architecture.copy_with(unit="qarepvgg")
        for name, architecture in table.items()
        if architecture.block != "vgg"
    }
    other_units = {unit: table["repvgg"].copy_with(unit=unit) for unit in ("dbb", "acnet")}
    return table | other_units | quantization_aware


ARCHITECTURES = _build_architecture_table()
# The architectures in the paper's published code, by experiment ID. They may differ from Table 3.
PUBLISHED_ARCHITECTURES = {
    "vgg-idt": ARCHITECTURES["vgg"],
    "vgg-se": ARCHITECTURES["vgg-se"],
    "repvgg-idt": ARCHITECTURES["repvgg"],
    "repvgg-se": ARCHITECTURES["repvgg-se"],
    "repvgg-ses": ARCHITECTURES["repvgg-se1"],
    "birepvgg-idt1": ARCHITECTURES["birepvgg-8-8"],
    "birepvgg-idt2": ARCHITECTURES["birepvgg-16-8"].copy_with(shared_unit=True),
    "birepvgg-idt3": ARCHITECTURES["birepvgg"],
    "birepvgg-se1": ARCHITECTURES["birepvgg-se-8-8"],
    "birepvgg-se2": ARCHITECTURES["birepvgg-se-16-8"].copy_with(shared_unit=True),
    "birepvgg-se3": ARCHITECTURES["birepvgg-se"],
    "repmaf-maf1": ARCHITECTURES["repmaf-v1"].copy_with(stem_pool=4),
    "repmaf-maf2": ARCHITECTURES["repmaf-v2"].copy_with(stem_pool=4),
    "repmaf-maf3": ARCHITECTURES["repmaf-v1"],
    "repmaf-maf4": ARCHITECTURES["repmaf-v2"],
    "repmaf-maf5": ARCHITECTURES["repmaf-v1"],
    "repmaf-maf6": ARCHITECTURES["repmaf-v2"],
}
ALL_ARCHITECTURES = ARCHITECTURES | PUBLISHED_ARCHITECTURES


class PrunedBlock(Record):
    """The branches of a block that `compress` retained. One branch is a convolution and a ReLU.

    A coarse branch alone is not upsampled, so the following blocks run at half the resolution.
    """

    branches: Literal["all", "fine", "coarse"]
    hidden: Width = 1  # The hidden width of the attention module.


class ModelSpec(Record):
    """The architecture, class count and layer sizes of a built-in network."""

    architecture: Architecture
    classes: Annotated[int, Field(ge=1, le=1_000_000)] = 10
    stem_width: Width = 64
    widths: Annotated[tuple[Width, ...], Field(min_length=1)] = (64, 128, 256, 512)
    depths: tuple[Annotated[int, Field(ge=1)], ...] = (1, 3, 4, 1)
    fused: bool = False  # The checkpoint stores each RepVGG unit as one convolution.
    pruned: tuple[PrunedBlock, ...] = ()  # One per stage. A pruned network has no BN.
    stem_stride: Annotated[int, Field(ge=1, le=_MAX_STEM_STRIDE)] = 1
    halved: tuple[int, ...] = ()  # The stages, numbered from 1, that follow a 2x2 max-pool.

    @model_validator(mode="after")
    def _validate_stages(self) -> Self:
        stage_count = len(self.widths)
        if stage_count != len(self.depths):
            raise ValueError(f"widths has {stage_count} entries, but depths has {len(self.depths)}")
        if self.pruned and stage_count != len(self.pruned):
            raise ValueError(f"widths has {stage_count} entries, but pruned has {len(self.pruned)}")
        if sum(self.depths) > MAX_BLOCKS:
            raise ValueError(f"the depths sum to {sum(self.depths)}, over {MAX_BLOCKS} blocks")
        if not set(self.halved) <= set(range(1, stage_count + 1)):
            raise ValueError(f"halved is {self.halved}, but the stages are 1 to {stage_count}")
        return self

    def adapt_to_input_size(self, size: Size) -> Self:
        """Return a copy whose strides reduce `size` to about the paper's 16x16 feature map."""
        side = math.sqrt(size[0] * size[1])
        halving_count = math.ceil(math.log2(side / _MAX_SIDE_WITHOUT_DOWNSAMPLING))
        halving_count = max(0, min(halving_count, min(size).bit_length() - 3))
        # The stem processes the largest feature map, so the second halving is its stride.
        pool_count = halving_count - 1 if halving_count > 1 else halving_count
        pool_count = min(pool_count, len(self.widths) - 1)
        stride = min(2 ** (halving_count - pool_count), _MAX_STEM_STRIDE)
        return self.copy_with(stem_stride=stride, halved=range(2, 2 + pool_count))


def get_architecture_name(architecture: Architecture) -> str:
    """Return the first name of `architecture` in `ALL_ARCHITECTURES`, or "custom"."""
    names = (name for name, candidate in ALL_ARCHITECTURES.items() if candidate == architecture)
    return next(names, CUSTOM_ARCHITECTURE)


def get_named_spec(
    name: str,
    classes: int = 10,
    widths: Sequence[int] | None = None,
    depths: Sequence[int] | None = None,
) -> ModelSpec:
    """Return the spec of the architecture `name`, by default with the paper's widths and depths."""
    if name not in ARCHITECTURES:
        base_names = [key for key in ARCHITECTURES if not key.endswith(("-qa", "-8", "-16"))]
        raise InputError(
            f"Unknown model {name!r}.{suggest_close_match(name, ARCHITECTURES)} "
            f"Choose from: {', '.join(base_names)}."
        )
    fields = {
        "architecture": ARCHITECTURES[name],
        "classes": classes,
        "stem_width": widths[0] if widths else None,
        "widths": widths,
        "depths": depths,
    }
    return ModelSpec.parse(drop_none(fields), "model")
