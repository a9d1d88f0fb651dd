"""File reading with user-facing errors, and atomic writing of outputs."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from repmaf.errors import InputError
from repmaf.types import StrPath
from repmaf.utils.scratch import commit_outputs, create_scratch_directory


@contextmanager
def translate_os_errors(action: str, path: Path) -> Iterator[None]:
    """Convert an OSError in the block to an InputError that names `action` and `path`."""
    try:
        yield
    except shutil.Error as error:  # From `copytree`, which lists a reason for each file.
        raise InputError(f"Can't {action} {path}: {error.args[0][0][-1]}.") from None
    except OSError as error:
        raise InputError(f"Can't {action} {path}: {error.strerror or error}.") from None


def read_header_bytes(path: Path) -> bytes:
    """Return the first 64 bytes of the model file at `path`.

    Raises:
        InputError: If `path` is a directory, unreadable, empty or a Git LFS pointer.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory, but a file is expected. Pass a file in it.")
    with translate_os_errors("read", path), path.open("rb") as file:
        header = file.read(64)
    if not header:
        raise InputError(f"{path} is empty. Copy or download it again.")
    if header.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return header


def read_text(path: Path, max_bytes: int, description: str) -> str:
    """Return the UTF-8 text of `path` without its byte order mark.

    `description` names the expected content in the error for a file over `max_bytes`.
    """
    with translate_os_errors("read", path):
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over {max_bytes >> 20} MB, the limit for {description}.")
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def hash_file(path: Path) -> str:
    """Return the SHA-256 digest of the file at `path`, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def get_size_on_disk(path: Path) -> int:
    """Return the size in bytes of the file at `path`, or of all files under that directory."""
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def validate_output_path(
    path: Path, inputs: Iterable[StrPath | None] = (), *, directory_marker: str | None = None
) -> None:
    """Raise InputError if `path` is not writable, or if writing it would destroy one of `inputs`.

    Commands call this before any slow work. With `directory_marker`, the output is a package
    directory, which is identified by containing a file of that name.
    """
    with translate_os_errors("write", path):
        if path.exists():
            required_file = path / directory_marker if directory_marker else path
            if not required_file.is_file():
                expected = "package" if directory_marker else "regular file"
                raise InputError(f"Can't write {path}: it exists and is not a {expected}.")
            if any(_contains_path(path, Path(source).resolve()) for source in inputs if source):
                raise InputError(
                    f"{path} is an input of this command. Choose a different output path."
                )
        directory = next(parent for parent in path.resolve().parents if parent.exists())
        tempfile.TemporaryFile(dir=directory).close()


def _contains_path(ancestor: Path, path: Path) -> bool:
    """Return whether `path` exists, and is `ancestor` or is under it."""
    return path.exists() and any(map(ancestor.samefile, (path, *path.parents)))


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield a staging path for `path`, and commit it and its siblings if the block succeeds."""
    target = path.resolve()
    with translate_os_errors("write", path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with create_scratch_directory(target.parent) as staging_directory:
            yield staging_directory / target.name
            commit_outputs(staging_directory)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield an empty temporary directory, which is removed even if the process is killed."""
    parent = Path(tempfile.gettempdir())
    with ExitStack() as stack:
        with translate_os_errors("write", parent):
            directory = stack.enter_context(create_scratch_directory(parent))
        yield directory


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write `content` to `path`, so that a failure leaves the previous file unchanged."""
    with stage_output(path) as staged_path:
        staged_path.write_bytes(content)
