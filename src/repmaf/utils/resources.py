"""The CPU cores and memory that this process may use, within its cgroup's limits (v1 or v2)."""

import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import cpuinfo
import numpy as np
import psutil

from repmaf.errors import require_range
from repmaf.types import MAX_THREADS

_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def count_available_cores(logical: bool = False) -> int:
    """Return the physical or `logical` core count, limited by CPU affinity and the CPU quota.

    A fractional quota is rounded down, since one throttled thread stalls the others.
    """
    limits = [psutil.cpu_count(logical=logical) or psutil.cpu_count() or 1]
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):  # macOS has no affinity.
        limits.append(len(process.cpu_affinity()))
    for directory in _iterate_cgroup_directories("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if values := _read_limits(directory, names):
                quota, period = values
                limits.append(max(1, quota // period))
    return min(limits)


def get_available_memory() -> int:
    """Return the machine's memory or the cgroup's limit, in bytes, whichever is lower.

    Current usage is not subtracted, so the result is the same in every run.
    """
    limits = [psutil.virtual_memory().total]
    for directory in _iterate_cgroup_directories("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _read_limits(directory, [name])
    return min(limits)


def _iterate_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, whose limits also apply.

    In a container only the root may exist, since the container's cgroup is mounted there.
    """
    try:
        lines = _CGROUP_MEMBERSHIP_PATH.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 lists no controllers.
            relative_path = Path(cgroup.lstrip("/"))
            for ancestor in (relative_path, *relative_path.parents):
                yield _CGROUP_ROOT / (controller if controllers else "") / ancestor


def _read_limits(directory: Path, names: list[str]) -> list[int]:
    """Return the integers in the files `names`, or [] if one is missing or is `max` or -1."""
    with suppress(OSError, ValueError):
        values = [int(word) for name in names for word in (directory / name).read_text().split()]
        if min(values) > 0:
            return values
    return []


@cache
def start_cpu_query() -> Future[dict[str, Any]]:
    """Start py-cpuinfo's query, which takes a second, mostly idle, in a background thread."""
    executor = ThreadPoolExecutor(max_workers=1)
    future = executor.submit(cpuinfo.get_cpu_info)
    executor.shutdown(wait=False)
    return future


def get_cpu_info() -> dict[str, Any]:
    """Return the CPU's name and feature flags, as py-cpuinfo reports them."""
    return start_cpu_query().result()


def describe_cpu_kernels() -> str:
    """Return the OS, CPU name and CPU features, which determine the kernels of a runtime."""
    info = get_cpu_info()
    # Under an emulator, only NumPy detects the emulated features.
    simd = np.show_config("dicts").get("SIMD Extensions")
    return f"{sys.platform} {info.get('brand_raw')} {info.get('flags')} {simd}"


def resolve_thread_count(requested_count: int | None) -> int:
    """Return `requested_count` after validation, or the available physical core count if None."""
    if requested_count is not None:
        require_range("--threads", requested_count, 1, MAX_THREADS)
        return requested_count
    return count_available_cores()
