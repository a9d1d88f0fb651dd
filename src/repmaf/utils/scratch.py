"""Scratch directories that commit several outputs together, even if the process is killed.

Outputs are staged in `SCRATCH/new`. Renaming that to `SCRATCH/ready` is the commit point: before it
no output is published, and after it every output is moved to the parent of `SCRATCH`.

Publishing takes one rename for each file and two for a directory. A kill between two renames leaves
files of two different artifacts, or no directory under the final name. Hashes detect that, but
can't repair it, and there may be no next write to recover it. So a cleanup process, which runs
this file with only the standard library, waits for its parent to exit, completes the renames and
removes `SCRATCH`. If both processes terminate, as in a power failure, the next write performs the
cleanup.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

_PREFIX = ".repmaf-"
_STAGING_NAME = "new"
_COMMITTED_NAME = "ready"
_BACKUP_NAME = "earlier"
_LOCK_FILE_NAME = "in-use"
_IS_WINDOWS = sys.platform == "win32"


@contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty staging directory under `parent`, and discard it unless it is committed."""
    for staging_directory in parent.glob(f"{_PREFIX}*/{_STAGING_NAME}"):
        _remove_abandoned_directory(staging_directory)
    directory = parent.absolute() / f"{_PREFIX}{os.urandom(6).hex()}"
    _register_for_cleanup(directory)
    # On Windows, 0o700 sets an owner-only ACL, which outputs inherit and keep when they are moved.
    directory.mkdir(0o777 if _IS_WINDOWS else 0o700)
    with _lock_directory(directory):
        try:
            with (directory / _LOCK_FILE_NAME).open("wb") if _IS_WINDOWS else nullcontext():
                (directory / _STAGING_NAME).mkdir()
                yield directory / _STAGING_NAME
        finally:
            _finalize_scratch_directory(directory)


def commit_outputs(staging_directory: Path) -> None:
    """Flush the entries of `staging_directory` to disk, and move them to their final paths."""
    for file in filter(Path.is_file, staging_directory.rglob("*")):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    committed_directory = staging_directory.with_name(_COMMITTED_NAME)
    output_directory = staging_directory.parents[1]
    # The lock prevents the renames of two concurrent exports from interleaving.
    with _lock_directory(output_directory) as is_locked:
        if is_locked:
            _complete_interrupted_commits(staging_directory)
        staging_directory.replace(committed_directory)
        _publish_outputs(committed_directory)


def _complete_interrupted_commits(staging_directory: Path) -> None:
    """Publish the outputs that this user's killed processes committed but did not publish.

    Only the output directory of `staging_directory` is searched.
    """
    for directory in staging_directory.parents[1].glob(f"{_PREFIX}*/{_COMMITTED_NAME}"):
        with suppress(OSError):
            if directory.stat().st_uid == staging_directory.stat().st_uid:
                _publish_outputs(directory)


def _remove_abandoned_directory(staging_directory: Path) -> None:
    """Remove the scratch directory of `staging_directory`, unless its process is still running."""
    with suppress(OSError), _lock_directory(staging_directory.parent, blocking=False) as is_locked:
        if _IS_WINDOWS:  # Windows can't lock a directory, but deleting an open file fails there.
            staging_directory.with_name(_LOCK_FILE_NAME).unlink(missing_ok=True)
        if (is_locked or _IS_WINDOWS) and staging_directory.exists():
            shutil.rmtree(staging_directory.parent, ignore_errors=True)


def _finalize_scratch_directory(directory: Path) -> None:
    """Publish the remaining committed outputs in `directory`, and then remove it."""
    try:
        if (directory / _COMMITTED_NAME).exists():
            with _lock_directory(directory.parent):
                _publish_outputs(directory / _COMMITTED_NAME)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _publish_outputs(committed_directory: Path) -> None:
    backup = committed_directory.with_name(_BACKUP_NAME)
    for entry in sorted(committed_directory.iterdir(), reverse=True):
        _replace_path(entry, committed_directory.parent.with_name(entry.name), backup)


def _replace_path(source: Path, target: Path, backup: Path) -> None:
    """Rename `source` to `target`, and restore a previous directory from `backup` on failure."""
    try:
        if source.is_dir() and target.exists():
            target.replace(backup)  # A directory can't be renamed over a non-empty one.
        source.replace(target)
    finally:
        if backup.exists() and not target.exists():
            backup.replace(target)


@contextmanager
def _lock_directory(directory: Path, blocking: bool = True) -> Iterator[bool]:
    """Lock `directory` exclusively, and yield whether the lock was acquired.

    Windows and some network file systems can't lock a directory.
    """
    with ExitStack() as stack:
        is_locked = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(directory, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
                is_locked = True
        yield is_locked


def _register_for_cleanup(directory: Path) -> None:
    pipe = _start_cleanup_process().stdin
    assert pipe is not None
    with suppress(BrokenPipeError):
        pipe.write(f"{json.dumps(str(directory))}\n".encode())


@cache
def _start_cleanup_process() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-I", "-S", __file__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        cwd=os.sep,
        start_new_session=True,
    )


if __name__ == "__main__":
    for line in sys.stdin.readlines():  # The pipe closes when the parent process exits.
        with suppress(OSError):
            _finalize_scratch_directory(Path(json.loads(line)))
