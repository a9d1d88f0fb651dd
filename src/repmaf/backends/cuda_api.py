"""The CUDA runtime through `cuda.bindings` 12 or 13, whose calls return a status first."""

from typing import Any

from repmaf.errors import RuntimeUnavailableError

try:
    from cuda.bindings import runtime as cudart
except ImportError:
    raise RuntimeUnavailableError(
        "CUDA's bindings are missing. Run `pip install cuda-bindings`, or with a CUDA 12 driver, "
        "as in JetPack 6, `pip install 'cuda-bindings<13'`."
    ) from None

__all__ = ["check_status", "cudart", "get_compute_capability", "get_gpu_name"]


def check_status(call_result: tuple[Any, ...]) -> Any:
    """Return the value in `call_result`, if any, or raise RuntimeUnavailableError on failure."""
    status, *results = call_result
    if status != cudart.cudaError_t.cudaSuccess:
        raise RuntimeUnavailableError(f"A CUDA call failed with {status.name}.")
    return results[0] if results else None


def _get_device_properties() -> Any:
    try:
        check_status(cudart.cudaGetDeviceCount())
        return check_status(cudart.cudaGetDeviceProperties(check_status(cudart.cudaGetDevice())))
    except (RuntimeUnavailableError, RuntimeError) as error:
        raise RuntimeUnavailableError(f"it needs an NVIDIA GPU and a driver. {error}") from None


def get_compute_capability() -> int:
    """Return the current GPU's compute capability, such as 90 for SM 9.0."""
    properties = _get_device_properties()
    return int(10 * properties.major + properties.minor)


def get_gpu_name() -> str:
    """Return the current GPU's name and compute capability."""
    properties = _get_device_properties()
    name = bytes(properties.name).partition(b"\0")[0].decode()
    return f"{name} (SM {get_compute_capability()})"
