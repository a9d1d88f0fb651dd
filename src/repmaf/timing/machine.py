"""A description of the hardware and software that a measurement was made on."""

import platform
from collections.abc import Iterable

from repmaf.manifest.schema import get_installed_versions
from repmaf.utils.records import Record
from repmaf.utils.resources import count_available_cores, get_available_memory, get_cpu_info

# The instruction set extensions that determine the speed of a matrix multiplication.
_VECTOR_EXTENSIONS = (
    "avx2",
    "avx_vnni",
    "avx512f",
    "avx512_vnni",
    "avx512_bf16",
    "amx_tile",
    "asimd",
    "sve",
)


class Machine(Record):
    """A machine's CPU, memory, operating system and package versions."""

    cpu: str
    vector_instructions: tuple[str, ...]
    logical_cores: int  # Limited to what the process may use, as is `memory_bytes`.
    memory_bytes: int
    system: str
    versions: dict[str, str]


def describe_machine(runtime_packages: Iterable[str]) -> Machine:
    """Describe this machine, with the versions of the `runtime_packages` that are installed."""
    versions = get_installed_versions("numpy", *runtime_packages)
    return Machine(
        cpu=get_cpu_info().get("brand_raw") or platform.machine(),
        vector_instructions=_list_vector_extensions(),
        logical_cores=count_available_cores(logical=True),
        memory_bytes=get_available_memory(),
        system=f"{platform.system()} {platform.machine()}",
        versions={"python": platform.python_version(), **versions},
    )


def is_x86_without_vnni() -> bool:
    """Return whether the CPU has AVX2 but no VNNI instructions for INT8 dot products."""
    extensions = _list_vector_extensions()
    return "avx2" in extensions and not any("vnni" in extension for extension in extensions)


def _list_vector_extensions() -> tuple[str, ...]:
    flags = get_cpu_info().get("flags", ())
    return tuple(extension for extension in _VECTOR_EXTENSIONS if extension in flags)
