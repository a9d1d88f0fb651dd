"""Default names of output files."""

import re
from pathlib import Path

from repmaf.errors import InputError

_SOURCE_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".bin", ".tar", ".onnx")


def get_default_stem(source: Path | None, model: str | None) -> Path:
    """Return the path, without a suffix, of the default outputs.

    It is derived from `source`, or from `model` if `source` is None.
    """
    if source is not None:
        # In a name such as weights_93.10, the text after the dot is not a suffix.
        return source.with_suffix("") if source.suffix.lower() in _SOURCE_SUFFIXES else source
    if model is None:
        raise InputError("A model in memory has no default output path. Pass `output`.")
    return Path(re.sub(r"[^\w.-]", "_", model.rpartition(":")[2]))
