"""The annotated field types that several commands share."""

from collections.abc import Mapping
from typing import Annotated, Any

from repmaf.options.metadata import Flag
from repmaf.options.parsers import parse_key_value_pairs
from repmaf.types import DEFAULT_MAX_DROP, ComputeUnits

OUTPUT_FLAGS = ("--output", "-o")

ArchOption = Annotated[
    str | None,
    Flag("The architecture or published model ID, if the file does not record it.", "NAME"),
]
WeightsOption = Annotated[
    str | None,
    Flag("The weights to load from a file that has several sets. Default: EMA.", "ema|raw|KEY"),
]
ModelOption = Annotated[
    str | None,
    Flag("An external model, from timm or a factory.", "timm:NAME|FILE.py:FACTORY", ("--model",)),
]
ModelArgsOption = Annotated[
    Mapping[str, Any] | None,
    Flag(
        "A keyword argument for --model. Repeatable.",
        "KEY=VALUE",
        ("--model-arg",),
        value_type=list[str],
        parse=parse_key_value_pairs,
    ),
]
ThreadsOption = Annotated[int | None, Flag("The thread count. Default: the physical cores.", "N")]
RuntimeOption = Annotated[str | None, Flag("Default: the default runtime of the file's format.")]
TuningRuntimeOption = Annotated[str | None, Flag("The runtime to tune for. Default: ort.")]
ComputeUnitsOption = Annotated[ComputeUnits | None, Flag("For the coreml runtime. Default: all.")]
MaxDropOption = Annotated[
    float | None, Flag(f"The maximum accuracy drop. Default: {DEFAULT_MAX_DROP}.", "POINTS")
]
ToleranceOption = Annotated[
    float | None,
    Flag("The maximum relative error of the parity check. Default: the model's.", "ERROR"),
]
