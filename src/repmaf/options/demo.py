"""The options of `demo`."""

from dataclasses import dataclass
from typing import Annotated

from repmaf.options.base import CommandOptions
from repmaf.options.metadata import Flag
from repmaf.types import StrPath


@dataclass(frozen=True)
class DemoOptions(CommandOptions):
    """The options of `repmaf.demo`."""

    out: Annotated[
        StrPath | None, Flag("Keep the files in this directory. Default: delete them.", "DIR")
    ] = None
