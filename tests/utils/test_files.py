"""Atomic outputs: any exit leaves the previous or the complete new output, and nothing else."""

import errno
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

import repmaf
from repmaf.utils.files import stage_output, write_atomically
from support import require_format, run_python

requires_posix = pytest.mark.skipif(
    sys.platform == "win32", reason="needs signals and resource limits"
)

# Rewrites a file, its companion and a package in an endless loop, with a new number each time.
_WRITER_SCRIPT = """
import itertools, sys
from pathlib import Path
from repmaf.utils.files import stage_output
for number in itertools.count(int(sys.argv[2]), 2):
    with stage_output(Path(sys.argv[1], "model.param")) as path:
        path.with_name("package").mkdir()
        for name in ("model.param", "model.bin", "package/weights"):
            (path.parent / name).write_text(f"{number} " * 20000)
    print(flush=True)
"""
# Writes the same outputs once, and kills itself just before the rename with the given index.
_INTERRUPTED_COMMIT_SCRIPT = """
import itertools, os, signal, sys
from pathlib import Path
from repmaf.utils.files import stage_output
replace, rename_indices = Path.replace, itertools.count()
def replace_or_kill(source, target):
    if next(rename_indices) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(source, target)
Path.replace = replace_or_kill
with stage_output(Path(sys.argv[1], "model.param")) as path:
    path.with_name("package").mkdir()
    for name in ("model.param", "model.bin", "package/weights"):
        (path.parent / name).write_text("new")
"""
_FULL_DISK_SCRIPT = """
import resource, signal, sys
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
from repmaf.cli.app import main
main(sys.argv[1:])
"""


def kill_processes(*processes):
    """Kill `processes`, and wait for their cleanup processes, which inherit the stderr pipes."""
    for process in processes:
        os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        assert process.communicate()[1] == b""


def start_python(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *map(str, arguments)], start_new_session=True, **pipes)


def read_tree(directory):
    return {
        str(x.relative_to(directory)): x.is_file() and x.read_bytes() for x in directory.rglob("*")
    }


@requires_posix
@pytest.mark.parametrize("writer_count", [1, 2])
def test_stage_output_leaves_consistent_files_after_kill(tmp_path, writer_count):
    generator = random.Random(0)
    for _ in range(12):
        processes = [
            start_python("-c", _WRITER_SCRIPT, tmp_path, first) for first in range(writer_count)
        ]
        for process in processes:
            assert process.stdout.readline()
        time.sleep(generator.uniform(0, 0.02))
        kill_processes(*processes)
        files = read_tree(tmp_path)
        assert files.pop("package") is False
        assert files.keys() == {"model.param", "model.bin", "package/weights"}
        (text,) = set(files.values())
        assert len(text.split()) == 20000


@requires_posix
@pytest.mark.parametrize("rename_index", range(5))
def test_stage_output_completes_commit_after_kill_between_renames(tmp_path, rename_index):
    """Rename 0 is the commit point. No later write is needed to recover the outputs."""
    names = ["model.param", "model.bin", "package/weights"]
    (tmp_path / "package").mkdir()
    for name in names:
        (tmp_path / name).write_text("previous")
    process = start_python("-c", _INTERRUPTED_COMMIT_SCRIPT, tmp_path, rename_index)
    assert (process.communicate()[1], process.returncode) == (b"", -signal.SIGKILL)
    expected = b"new" if rename_index else b"previous"
    assert read_tree(tmp_path) == {"package": False, **dict.fromkeys(names, expected)}


@requires_posix
def test_export_keeps_previous_file_after_kill(plain_onnx, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"earlier")
    process = start_python("-m", "repmaf", "export", "onnx", plain_onnx, "--chunk", 2, "-o", path)
    while not any(tmp_path.glob(".repmaf-*/new/model.onnx")):
        assert process.poll() is None
    kill_processes(process)
    assert read_tree(tmp_path) == {"model.onnx": b"earlier"}


def test_concurrent_exports_leave_one_complete_file(plain_onnx, tmp_path):
    path = tmp_path / "model.onnx"
    command = "-m", "repmaf", "export", "onnx", plain_onnx, "-o", path, "--chunk"
    for process in [start_python(*command, 2), start_python(*command, 3)]:
        assert (process.communicate()[1], process.returncode) == (b"", 0)
    assert repmaf.verify(path).passed
    assert list(tmp_path.iterdir()) == [path]


@requires_posix
def test_stage_output_removes_only_abandoned_scratch_directories(tmp_path):
    (tmp_path / ".repmaf-0/new").mkdir(parents=True)
    with stage_output(tmp_path / "first") as first:
        first.write_bytes(b"1")
        write_atomically(tmp_path / "second", b"2")
    assert read_tree(tmp_path) == {"first": b"1", "second": b"2"}


def test_write_atomically_keeps_previous_file_if_fsync_fails(tmp_path, monkeypatch):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "model.onnx").write_bytes(b"earlier")
    monkeypatch.setattr("os.fsync", raise_no_space)
    with pytest.raises(repmaf.InputError, match="No space left"):
        write_atomically(tmp_path / "model.onnx", b"new")
    assert read_tree(tmp_path) == {"model.onnx": b"earlier"}


@requires_posix
@pytest.mark.parametrize(("format", "name"), [("onnx", "model.onnx"), ("ncnn", "model.param")])
def test_export_reports_full_disk_in_one_line(plain_onnx, tmp_path, format, name):
    require_format(format)
    (path := tmp_path / name).write_bytes(b"earlier")
    result = run_python("-B", "-c", _FULL_DISK_SCRIPT, "export", format, plain_onnx, "-o", path)
    assert (result.returncode, result.stderr) == (
        2,
        f"Error: Can't write {path}: File too large.\n",
    )
    assert read_tree(tmp_path) == {name: b"earlier"}


@requires_posix
def test_windows_scratch_directory_inherits_permissions_and_is_removed(tmp_path, monkeypatch):
    """Mock Windows, where deleting an open file fails."""
    unlink = Path.unlink

    def unlink_marker_if_closed(path, missing_ok=False):
        if str(path) in [file.path for file in psutil.Process().open_files()]:
            raise PermissionError
        unlink(path, missing_ok)

    monkeypatch.setattr("repmaf.utils.scratch._IS_WINDOWS", True)
    monkeypatch.setattr(
        "repmaf.utils.scratch._lock_directory", lambda *_, **options: nullcontext(False)
    )
    monkeypatch.setattr(Path, "unlink", unlink_marker_if_closed)
    (tmp_path / ".repmaf-0/new").mkdir(parents=True)
    (tmp_path / ".repmaf-0/in-use").touch()
    with stage_output(tmp_path / "first") as first:
        assert first.parents[1].stat().st_mode == first.parent.stat().st_mode
        first.write_bytes(b"1")
        write_atomically(tmp_path / "second", b"2")
    assert read_tree(tmp_path) == {"first": b"1", "second": b"2"}
