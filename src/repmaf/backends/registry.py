"""The backends. Every list of formats or runtimes derives from `BACKENDS`."""

from typing import Annotated, Any

from repmaf.backends import pytorch
from repmaf.backends.spec import BackendSpec, RuntimeSpec, import_object
from repmaf.errors import require_choice

_BACKEND_SPECS: tuple[BackendSpec, ...] = (
    import_object("repmaf.backends.onnx:BACKEND"),
    import_object("repmaf.backends.coreml:BACKEND"),
    import_object("repmaf.backends.tensorrt:BACKEND"),
    import_object("repmaf.backends.litert:BACKEND"),
    import_object("repmaf.backends.ncnn:BACKEND"),
)

BACKENDS = {backend.name: backend for backend in _BACKEND_SPECS}
RUNTIMES = {
    runtime.name: runtime
    for runtimes in (*(backend.runtimes for backend in _BACKEND_SPECS), pytorch.RUNTIMES)
    for runtime in runtimes
}
# The format of the export pipeline's own graph, and the default.
GRAPH_BACKEND = next(backend for backend in _BACKEND_SPECS if backend.stores_onnx_graph)


class _FormatEnum:
    """Pydantic metadata that lists the formats in a JSON schema."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {**handler(schema), "enum": list(BACKENDS)}


FormatName = Annotated[str, _FormatEnum()]


def get_backend(name: str) -> BackendSpec:
    """Return the backend of the format `name`, or raise InputError."""
    require_choice("format", name, BACKENDS)
    return BACKENDS[name]


def get_runtime(name: str) -> RuntimeSpec:
    """Return the runtime `name`, or raise InputError."""
    require_choice("runtime", name, RUNTIMES)
    return RUNTIMES[name]


def list_packages() -> list[str]:
    """Return the distributions whose versions can affect a runtime's results or speed."""
    names = [name for backend in _BACKEND_SPECS for name in backend.distributions]
    return list(dict.fromkeys([*names, *pytorch.DISTRIBUTIONS]))
