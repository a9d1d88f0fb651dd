"""The artifact variants that a report compares, and the command that exports each."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repmaf.backends.registry import get_runtime
from repmaf.backends.runtimes import explain_unavailability, get_default_runtime
from repmaf.backends.spec import BackendSpec, RuntimeSpec
from repmaf.quantization.config import select_runtime_form
from repmaf.types import IntegerForm, Precision


@dataclass(frozen=True)
class ArtifactVariant:
    """One artifact of a report, and the names of the runtimes that it is measured on."""

    backend: BackendSpec
    precision: Precision
    runtimes: tuple[str, ...]
    is_tuned: bool = False  # Whether it is tuned for `runtimes[0]`, its only runtime.
    form: IntegerForm | None = None

    @property
    def name(self) -> str:
        """The variant's name in the report, such as "ONNX INT8, plain"."""
        parts = [f"{self.backend.title} {self.precision.upper()}"]
        if self.is_tuned:
            parts.append("tuned")
        if self.form:
            parts.append(self.form)
        return ", ".join(parts)

    @property
    def tag(self) -> str:
        """The part of the variant's file name between the model's stem and the suffix."""
        tag = f"{self.runtimes[0]}-tuned" if self.is_tuned else self.precision
        return f"{tag}-{self.form}" if self.form else tag


def iterate_variants(backend: BackendSpec) -> Iterator[ArtifactVariant]:
    """Yield a variant of `backend` for each precision, and then one for each tunable runtime."""
    runtimes = select_runtimes(backend)
    for precision in backend.precisions:
        names_by_form: dict[IntegerForm | None, list[str]] = {}
        for runtime in runtimes:
            form = select_runtime_form(runtime) if precision == "int8" else None
            names_by_form.setdefault(form, []).append(runtime.name)
        for form, names in names_by_form.items():
            yield ArtifactVariant(backend, precision, tuple(names), form=form)
    for runtime in runtimes:
        if runtime.is_tunable:
            yield ArtifactVariant(backend, "fp32", (runtime.name,), is_tuned=True)


def select_runtimes(backend: BackendSpec) -> list[RuntimeSpec]:
    """Return the available runtimes of `backend` if it stores an ONNX graph, or its default one."""
    if backend.stores_onnx_graph:
        return [runtime for runtime in backend.runtimes if not explain_unavailability(runtime.name)]
    return [get_runtime(get_default_runtime(backend.name))]


def format_export_command(format: str, checkpoint: Path | None, options: Mapping[str, Any]) -> str:
    """Return the POSIX shell command for `options`, which are fields of `ExportOptions`."""
    arguments = ["repmaf", "export", format]
    if checkpoint:
        arguments.append(_format_argument(checkpoint))
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is None:
            continue
        if name == "model_args":
            for key, argument in value.items():
                arguments += ["--model-arg", f"{key}={argument!r}"]
        elif value is True:
            arguments.append(flag)
        else:
            arguments += [flag, _format_argument(value)]
    return shlex.join(arguments)


def _format_argument(value: object) -> str:
    if isinstance(value, tuple):
        is_size = len(value) == 2 and all(isinstance(item, int) for item in value)
        return ("x" if is_size else ",").join(map(str, value))
    resembles_flag = isinstance(value, Path) and str(value).startswith("-")
    return f"./{value}" if resembles_flag else str(value)
