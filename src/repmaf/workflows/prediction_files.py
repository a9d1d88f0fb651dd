"""The names of the files that `predict` writes for each image."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePath

from repmaf.data.labels import fold_case
from repmaf.errors import InputError
from repmaf.utils.files import validate_output_path


class OutputPlanner:
    """An assignment of output paths that are distinct, even on a case-insensitive file system.

    Args:
        arguments: The files and directories that were passed to `predict`.
        names: For each image, its path relative to the directory that was passed, or its name.
    """

    def __init__(self, arguments: Iterable[Path], names: Mapping[Path, PurePath]) -> None:
        self._arguments = list(arguments)
        self._names = names
        self._assigned: set[str] = set()

    def assign_paths(
        self, flag: str, directory: Path, get_suffix: Callable[[Path], str]
    ) -> dict[Path, Path]:
        """Return a path under `directory`, the value of `flag`, for each image.

        The path is the image's relative name with `get_suffix(image)`, and a number if it is taken.

        Raises:
            InputError: If `directory` is not writable or is inside an input, or a path is an input.
        """
        real_directory = directory.resolve()
        for argument in self._arguments:
            if argument.is_dir() and real_directory.is_relative_to(argument.resolve()):
                raise InputError(
                    f"{flag} {directory} is inside the input {argument}, so its files would become "
                    "inputs. Choose a directory outside it."
                )
        input_ids = set(map(_get_file_id, (*self._arguments, *self._names))) - {None}
        paths = {}
        for image, name in self._names.items():
            stems = (name.stem if x == 1 else f"{name.stem}-{x}" for x in count(1))
            candidates = (name.with_name(stem + get_suffix(image)) for stem in stems)
            name = next(x for x in candidates if self._reserve_path(real_directory / x))
            paths[image] = directory / name
            if _get_file_id(paths[image]) in input_ids:
                raise InputError(
                    f"{paths[image]} is an input of this command. Choose another {flag} directory."
                )
        if paths:
            validate_output_path(next(iter(paths.values())))
        return paths

    def _reserve_path(self, path: Path) -> bool:
        """Mark `path` as assigned, and return whether it was free."""
        key = fold_case(str(path))
        is_free = key not in self._assigned
        self._assigned.add(key)
        return is_free


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the identity of the file at `path`, which links share, or None if there is none."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
