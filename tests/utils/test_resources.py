"""CPU and memory limits from cgroups v1 and v2."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from repmaf.data.preprocessing import get_max_images_in_memory
from repmaf.utils import resources
from repmaf.utils.resources import resolve_thread_count

GIB = 2**30
V1_MEMBERSHIP = "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/\n0::/docker/abc\n"
V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.fixture
def write_cgroup(monkeypatch, tmp_path):
    """Mock a machine with 32 cores and 64 GiB, and return a function that writes its cgroup."""
    monkeypatch.setattr("psutil.cpu_count", lambda logical=True: 64 if logical else 32)
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda self: range(48), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")

    def write_files(membership: str, files: dict[str, str]) -> None:
        for name, content in {"membership": membership, **files}.items():
            path = Path(tmp_path, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)

    return write_files


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "max 100000\n"}, 32),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/pod/app\n", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        (V1_MEMBERSHIP, {"cpu/cpu.cfs_quota_us": "300000", **V1_PERIOD}, 3),
        (V1_MEMBERSHIP, {"cpu/cpu.cfs_quota_us": "-1", **V1_PERIOD}, 32),
    ],
)
def test_default_thread_count_respects_cpu_quota(write_cgroup, membership, files, expected):
    write_cgroup(membership, files)
    assert resolve_thread_count(None) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected_gib"),
    [
        ("0::/\n", {"memory.max": "max\n"}, 64),
        ("0::/pod/app\n", {"pod/memory.max": str(3 * GIB), "pod/app/memory.max": "max"}, 3),
        (V1_MEMBERSHIP, {"memory/docker/abc/memory.limit_in_bytes": str(2 * GIB)}, 2),
        (V1_MEMBERSHIP, {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, 64),
    ],
)
def test_memory_limit_respects_cgroup(write_cgroup, membership, files, expected_gib):
    write_cgroup(membership, files)
    assert resources.get_available_memory() == expected_gib * GIB
    assert get_max_images_in_memory((32, 32)) == expected_gib * GIB // 3 // 3072


def test_resources_fall_back_to_machine_without_cgroups(write_cgroup):
    assert resources.count_available_cores() == 32
    assert resources.count_available_cores(logical=True) == 48
    assert resources.get_available_memory() == 64 * GIB
