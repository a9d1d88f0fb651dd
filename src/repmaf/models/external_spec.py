"""The specification of a model from timm or from user code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator
from typing_extensions import Self

from repmaf.utils.records import Record

TIMM_PREFIX = "timm:"
PRETRAINED_ARGUMENT = "pretrained"


class ExternalModelSpec(Record):
    """The name, arguments and attributes from which an external model is built."""

    name: str  # The value of --model, without a directory.
    arguments: dict[str, Any] = Field(default_factory=dict)
    # By dotted path: the values in which a pickled module differed from the built one.
    # They may be tensors, so they are not dumped as JSON.
    attributes: dict[str, Any] = Field(default_factory=dict, exclude=True)

    @classmethod
    def from_options(cls, model: str, arguments: Mapping[str, Any]) -> Self:
        """Build a spec from the values of --model and --model-arg."""
        location, _, factory = model.rpartition(":")
        if model.startswith(TIMM_PREFIX):
            arguments = {key: x for key, x in arguments.items() if key != PRETRAINED_ARGUMENT}
        elif location.endswith(".py"):
            model = f"{Path(location).name}:{factory}"
        return cls.parse({"name": model, "arguments": arguments}, "--model-arg")

    @field_validator("arguments")
    @classmethod
    def _validate_serializable(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            json.dumps(arguments)
        except TypeError:
            raise ValueError("each value must be a number, a string, or a list of those") from None
        return arguments

    @property
    def is_timm(self) -> bool:
        return self.name.startswith(TIMM_PREFIX)
