"""The evaluation images of a model that is not a classifier, with any masks or annotations."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from repmaf.data.annotations.boxes import BoxAnnotation
from repmaf.data.directories import ImageFiles
from repmaf.data.layout import get_split_name
from repmaf.data.masks import pair_masks, validate_masks
from repmaf.data.scanning import SkippedPaths, list_images
from repmaf.errors import InputError
from repmaf.progress import Progress
from repmaf.utils.numerics import build_object_array
from repmaf.utils.text import format_count, format_truncated_list

_SPLIT_PREFERENCE = ("test", "eval", "val", None, "train")  # None is outside every split.
_IMAGES_NAME = "images"


def find_unlabeled_images(root: Path) -> ImageFiles:
    """Return the images of the preferred split of `root`, or all if it has no splits.

    Raises:
        InputError: If `root` is unreadable or has no images.
    """
    images, notes = _list_images(root)
    return _select_split(root, images, images, notes)


def find_masked_images(
    root: Path,
    directory: Path,
    labels: Sequence[str],
    progress: Progress,
    prefers_validation: bool = False,
) -> ImageFiles:
    """Return the images of the preferred split that has masks, with a `MaskFile` as each target.

    Raises:
        InputError: If an image has no mask in `directory`, or a mask is invalid for `labels`.
    """
    images, notes = _list_images(root, directory)
    images, masks = pair_masks(directory, root, images)
    if not images:
        raise InputError(f"{root} has no images other than the masks in {directory}.")
    files = _select_split(root, images, list(masks) or images, notes, prefers_validation)
    if missing := [path for path in files.paths if path not in masks]:
        raise InputError(
            f"{directory} has no mask for {format_truncated_list(missing)}. A mask is a PNG file "
            f"with the relative path or the stem of its image, such as {missing[0].stem}.png."
        )
    paths = [masks[path] for path in files.paths]
    targets, mask_notes = validate_masks(paths, len(labels) or None, progress)
    return replace(files, targets=build_object_array(targets), notes=files.notes + mask_notes)


def find_annotated_images(
    root: Path, path: Path, labels: Sequence[str], prefers_validation: bool = False
) -> ImageFiles:
    """Return the images of the preferred split that is annotated, with a `BoxAnnotation` each.

    `path` is a COCO file, which must list an image for it to be used, or a directory of YOLO files,
    in which an image with no file has no objects.

    Raises:
        InputError: If the annotations are invalid for `labels`, or have no box for the images.
    """
    from repmaf.data.annotations.coco import read_coco  # Building its schema takes time.
    from repmaf.data.annotations.yolo import read_yolo

    images, notes = _list_images(root, path)
    annotations = (read_yolo if path.is_dir() else read_coco)(path, images, labels)
    if not annotations:
        expected = f"file such as {images[0].stem}.txt" if path.is_dir() else "file_name"
        raise InputError(
            f"{path} has no {expected} for any image in {root}, such as {images[0]}. "
            "--annotations takes a COCO JSON file, or a directory of YOLO text files."
        )
    files = _select_split(root, images, list(annotations), notes, prefers_validation)
    paths, notes = files.paths, files.notes
    if missing := [image for image in paths if image not in annotations]:
        count = format_count(len(missing), "image")
        summary = f"Scored {count} with no label file as having no objects"
        if not path.is_dir():
            summary = f"Skipped {count} that {path} doesn't list"
            paths = [image for image in paths if image in annotations]
        notes += (f"{summary}: {format_truncated_list(missing)}.",)
    targets = [annotations.get(image, BoxAnnotation(str(path), ())) for image in paths]
    if not any(target.rows for target in targets):
        raise InputError(f"{path} has no boxes for the images in {files.origin}.")
    return ImageFiles(files.origin, paths, build_object_array(targets), notes)


def list_unlabeled_splits(
    root: Path, ground_truth: Path | None, has_masks: bool
) -> dict[str, ImageFiles]:
    """Return the images under `root` by split. Without any split, they are all "train".

    Raises:
        InputError: If `root` is unreadable or has no images.
    """
    images, notes = _list_images(root, ground_truth)
    if ground_truth and has_masks:
        images, _ = pair_masks(ground_truth, root, images)
    names = {parent: _find_split(root, parent)[0] for parent in {path.parent for path in images}}
    examples = {names[path.parent]: path for path in images}
    splits = {name: _select_split(root, images, [path], notes) for name, path in examples.items()}
    evaluation = splits.get("test") or splits.get("eval")
    training = splits.get("train") or splits.get(None)
    candidates = {"train": training, "val": splits.get("val"), "test": evaluation}
    return {name: files for name, files in candidates.items() if files}


def _list_images(
    root: Path, ground_truth: Path | None = None
) -> tuple[list[Path], tuple[str, ...]]:
    """Return the images under `root`, or only those in `images` directories, with notes.

    The notes omit the files of `ground_truth`.
    """
    skipped = SkippedPaths()
    images = list_images([root], skipped)[root].images
    if not images:
        raise InputError(" ".join([f"{root} has no images.", *skipped.format_notes()]))
    if ground_truth:
        skipped.remove_suffixes({".txt", ".json"})
    notes = skipped.format_notes()
    others = {path for path in images if _IMAGES_NAME not in _list_top_names(root, path)}
    if len(others) == len(images):
        return images, notes
    unused = [x for x in sorted(others) if not (ground_truth and x.is_relative_to(ground_truth))]
    notes += _describe_skipped_images(unused, f"outside the `{_IMAGES_NAME}` directories")
    return [path for path in images if path not in others], notes


def _describe_skipped_images(paths: Sequence[Path], qualifier: str) -> tuple[str, ...]:
    count = format_count(len(paths), "image")
    return (f"Skipped {count} {qualifier}: {format_truncated_list(paths)}.",) if paths else ()


def _select_split(
    root: Path,
    images: Sequence[Path],
    eligible: Sequence[Path],
    notes: tuple[str, ...],
    prefers_validation: bool = False,
) -> ImageFiles:
    """Return the `images` of the preferred split among those that contain an `eligible` image."""
    splits = {parent: _find_split(root, parent) for parent in {path.parent for path in images}}
    eligible_names = {splits[path.parent][0] for path in eligible}
    preference = ("val", *_SPLIT_PREFERENCE) if prefers_validation else _SPLIT_PREFERENCE
    name = min(eligible_names, key=preference.index)
    directories = sorted({directory for other, directory in splits.values() if other == name})
    if name == "train":
        notes += ("These are the training images, so a score on ground truth may be too high.",)
    # With images both inside and outside the splits, a directory may only be named like one.
    others = [x for x in images if (splits[x.parent][0] is None) != (name is None)]
    notes += _describe_skipped_images(others, "outside the splits" if name else "in a split")
    paths = [path for path in images if splits[path.parent][0] == name]
    return ImageFiles(" and ".join(map(str, directories)), paths, None, notes)


def _find_split(root: Path, directory: Path) -> tuple[str | None, Path]:
    """Return the name and the path of the split that contains `directory`, or None and `root`."""
    path = root
    for part in directory.relative_to(root).parts:
        path /= part
        if name := get_split_name(part):
            return name, path
        if part.lower() != _IMAGES_NAME:
            break
    return None, root


def _list_top_names(root: Path, image: Path) -> list[str]:
    """Return the first directory of `image` under `root` and, after a split, the second."""
    names = [name.lower() for name in image.parent.relative_to(root).parts[:2]]
    return names if names and get_split_name(names[0]) else names[:1]
