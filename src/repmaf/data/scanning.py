"""Directory traversal that lists images and records every skipped entry."""

import os
import re
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from PIL import Image

from repmaf.utils.files import translate_os_errors
from repmaf.utils.text import format_count, format_truncated_list

_IMAGE_SUFFIXES = frozenset(
    """.apng .avif .bmp .dib .gif .j2k .jfi .jfif .jif .jp2 .jpe .jpeg .jpf .jpg .jpx .mpo .pbm .pcx
    .pgm .pjp .pjpeg .png .pnm .ppm .qoi .tga .tif .tiff .webp""".split()  # noqa: SIM905
)
_PLUGIN_SUFFIXES = frozenset({".heic", ".heif", ".jxl"})  # Listed if a plugin is registered.
_SYSTEM_NAME = re.compile(
    r"\._|\.repmaf-|__MACOSX|@eaDir|(\.DS_Store|\.lock|Thumbs\.db|desktop\.ini|lost\+found)$"
)
# `repmaf train` keeps `.lock` only while it runs. The checkpoints remain afterward.
_RUN_MARKERS = frozenset({".lock", "last.pth", "best.pth"})
_RUN_PLOT = "curves.png"


class SkipReason(Enum):
    """The reasons to skip an entry, each as a singular noun, its plural and a qualifier."""

    NOT_IMAGE = "file", "files", "with no image extension"
    NO_DECODER = "image", "images", "in a format that Pillow can't read (convert to JPEG or PNG)"
    NO_CLASS = "image", "images", "outside the class directories"
    HIDDEN = "hidden entry", "hidden entries", ""
    DANGLING_LINK = "link", "links", "with a missing target"
    REPEATED_DIRECTORY = "link", "links", "to a parent directory or one that is already read"
    NOT_SPLIT = "directory", "directories", "outside the splits"
    UNLABELED_SPLIT = "split", "splits", "with no class directories"
    RUN_DIRECTORY = "directory", "directories", "of training output"


class SkippedPaths:
    """The skipped entries of a data directory, with the reason for each."""

    def __init__(self) -> None:
        self._reasons: dict[Path, SkipReason] = {}

    def add_paths(self, reason: SkipReason, *paths: Path) -> None:
        """Record that `paths` were skipped for `reason`."""
        self._reasons.update(dict.fromkeys(paths, reason))

    def remove_suffixes(self, suffixes: Collection[str]) -> None:
        """Discard the recorded paths that have one of the lowercase `suffixes`."""
        self._reasons = {
            path: x for path, x in self._reasons.items() if path.suffix.lower() not in suffixes
        }

    def format_notes(self) -> tuple[str, ...]:
        """Return one note for each skip reason, with the path count and a truncated path list."""
        notes = []
        for reason in SkipReason:
            if paths := [path for path, value in self._reasons.items() if value is reason]:
                noun, plural, qualifier = reason.value
                subject = f"{format_count(len(paths), noun, plural)} {qualifier}".strip()
                notes.append(f"Skipped {subject}: {format_truncated_list(paths)}.")
        return tuple(notes)


@dataclass
class DirectoryEntries:
    """The entries of one directory, each list sorted by name."""

    images: list[Path] = field(default_factory=list)
    directories: list[Path] = field(default_factory=list)
    dangling_links: list[Path] = field(default_factory=list)
    run_directories: list[Path] = field(default_factory=list)  # May be the directory itself.


def scan_directory(directory: Path, skipped: SkippedPaths | None = None) -> DirectoryEntries:
    """Classify the entries of `directory`, adding those that can't be used to `skipped`."""
    skipped = skipped or SkippedPaths()
    with translate_os_errors("read", directory), os.scandir(directory) as iterator:
        entries = {entry.name: entry for entry in iterator}
    is_run_directory = not _RUN_MARKERS.isdisjoint(entries)
    result = DirectoryEntries(run_directories=[directory] if is_run_directory else [])
    suffixes = _IMAGE_SUFFIXES | _PLUGIN_SUFFIXES.intersection(Image.EXTENSION)
    for name, entry in sorted(entries.items()):
        if _SYSTEM_NAME.match(name) or (is_run_directory and name == _RUN_PLOT):
            continue
        path = directory / name
        is_link = entry.is_symlink()
        suffix = name[name.rfind(".") :].lower()  # Faster than `path.suffix`.
        if name.startswith("."):
            skipped.add_paths(SkipReason.HIDDEN, path)
        elif suffix == ".mlpackage":  # An exported model, although it is a directory.
            skipped.add_paths(SkipReason.NOT_IMAGE, path)
        elif os.path.isdir(path) if is_link else entry.is_dir():  # noqa: PTH112 - never raises
            if is_link and _is_link_to_ancestor(path):
                skipped.add_paths(SkipReason.REPEATED_DIRECTORY, path)
            else:
                result.directories.append(path)
        elif suffix in suffixes and (is_link or entry.is_file()):
            result.images.append(path)  # If it is a dangling link, decoding reports it.
        elif is_link and not os.path.exists(path):  # noqa: PTH110 - never raises
            result.dangling_links.append(path)
            skipped.add_paths(SkipReason.DANGLING_LINK, path)
        elif suffix in _PLUGIN_SUFFIXES:
            skipped.add_paths(SkipReason.NO_DECODER, path)
        else:
            skipped.add_paths(SkipReason.NOT_IMAGE, path)
    return result


def list_images(directories: Sequence[Path], skipped: SkippedPaths) -> dict[Path, DirectoryEntries]:
    """Return the images and the training runs under each of `directories`.

    Each directory is read once, preferably through a path with no symbolic link. The result omits
    an element of `directories` that links to another element.
    """
    results: dict[Path, DirectoryEntries] = {}
    visited: set[Path] = set()
    nested_roots: set[Path] = set()
    pending = deque((root, root) for root in sorted(directories, key=Path.is_symlink))
    links: deque[tuple[Path, Path]] = deque()
    while pending or links:
        root, directory = (pending or links).popleft()
        if (target := directory.resolve()) in visited:
            skipped.add_paths(SkipReason.REPEATED_DIRECTORY, directory)
            continue
        visited.add(target)
        entries = scan_directory(directory, skipped)
        result = results.setdefault(root, DirectoryEntries())
        result.images += entries.images
        result.run_directories += entries.run_directories
        for child in entries.directories:
            nested_roots.add(root)
            (links if child.is_symlink() else pending).append((root, child))
    for root in nested_roots:
        # Depth-first order by name, which a stored run's fingerprint depends on.
        results[root].images.sort(key=lambda path: path.parts)
    return {root: results[root] for root in directories if root in results}


def _is_link_to_ancestor(link: Path) -> bool:
    target = link.resolve()
    parents = Path(os.path.abspath(link)).parents  # noqa: PTH100 - must not follow links
    return any(parent.resolve().is_relative_to(target) for parent in parents)
