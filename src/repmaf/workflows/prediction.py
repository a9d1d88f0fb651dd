"""Running an artifact on image files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path, PurePath

import numpy as np

from repmaf.backends.artifacts import read_manifest, require_intact_weights
from repmaf.backends.runtimes import choose_runtime, open_session, resolve_session_options
from repmaf.backends.session import Session
from repmaf.data.geometry import SourceImage
from repmaf.data.images import map_files, resize_with_sizes, try_transform_image
from repmaf.data.preprocessing import Pixels, choose_batch_size
from repmaf.data.scanning import SkippedPaths, list_images
from repmaf.errors import InputError, ParityError
from repmaf.evaluation.metrics import get_logits
from repmaf.evaluation.tasks import require_image_input
from repmaf.manifest.schema import Manifest
from repmaf.options.predict import PredictOptions
from repmaf.utils.text import format_count, format_truncated_list
from repmaf.workflows.prediction_files import OutputPlanner
from repmaf.workflows.prediction_schema import AnyPrediction, PredictionFailure, PredictReport
from repmaf.workflows.prediction_tasks import PREDICTORS, PredictionContext


class IncompletePredictionError(InputError):
    """An error for unreadable inputs. `report` lists them, and the other predictions."""

    def __init__(self, message: str, report: PredictReport | None = None) -> None:
        super().__init__(message)
        self.report = report


def run_predict(options: PredictOptions) -> PredictReport:
    """Run the artifact on `options.images`, as `repmaf.predict` documents."""
    if options.top < 1:
        raise InputError(f"--top must be 1 or more, not {options.top}.")
    artifact = Path(options.artifact)
    manifest = read_manifest(artifact)
    require_image_input(manifest.input, "predict")
    _validate_task_options(options, manifest)
    runtime = choose_runtime(manifest.format, options.runtime)
    session_options = resolve_session_options(
        runtime, options.threads, options.compute_units, manifest.precision
    )
    inputs = options.images
    arguments = list(map(Path, [inputs] if isinstance(inputs, str | PathLike) else inputs))
    skipped = SkippedPaths()
    listed_images, failures = _list_input_images(arguments, skipped)
    context = _plan_files(PredictionContext(manifest, options), arguments, dict(listed_images))

    paths = [path for path, _ in listed_images]
    preprocessing = manifest.input.preprocessing
    read_image = partial(try_transform_image, partial(resize_with_sizes, preprocessing))
    decoded = map_files(read_image, paths, options.progress, "Predicting")
    results = zip(paths, decoded, strict=True)
    predictions: list[AnyPrediction] = []
    with open_session(runtime, artifact, session_options) as session:
        require_intact_weights(artifact, manifest)
        while batch := list(islice(results, choose_batch_size(preprocessing.size))):
            images: list[tuple[SourceImage, Pixels]] = []
            for path, result in batch:
                if isinstance(result, InputError):
                    failures.append(PredictionFailure(path=path, error=str(result)))
                else:
                    pixels, size, decoded_size = result
                    images.append((SourceImage(path, size, decoded_size, preprocessing), pixels))
            if images:
                predictions += _predict_batch(session, context, images)
    report = PredictReport(
        runtime=session.runtime,
        evidence=session.evidence,
        predictions=tuple(predictions),
        failures=tuple(failures),
        notes=skipped.format_notes(),
    )
    if failures:
        raise IncompletePredictionError(_summarize_failures(report, manifest), report)
    return report


def _validate_task_options(options: PredictOptions, manifest: Manifest) -> None:
    for name, value in options.to_dict().items():
        tasks = [task for task, predictor in PREDICTORS.items() if name in predictor.option_names]
        if tasks and value is not None and manifest.task not in tasks:
            raise InputError(
                f"--{name} is for a model with --task {'|'.join(tasks)}, but the task of "
                f"{options.artifact} is {manifest.task}."
            )
    if options.iou is not None and manifest.postprocessing.output_box_layout == "yolov10":
        raise InputError(
            f"--iou has no effect, since {options.artifact} returns final detections. Remove it."
        )


def _list_input_images(
    arguments: Sequence[Path], skipped: SkippedPaths
) -> tuple[list[tuple[Path, PurePath]], list[PredictionFailure]]:
    """Return each image with its relative name, and a failure for each directory with none."""
    images: list[tuple[Path, PurePath]] = []
    failures: list[PredictionFailure] = []
    for path in arguments:
        try:
            if not path.is_dir():
                images.append((path, PurePath(path.name)))
            elif paths := list_images([path], skipped)[path].images:
                images += ((image, image.relative_to(path)) for image in paths)
            else:
                raise InputError(f"The directory {path} has no images.")
        except InputError as error:
            failures.append(PredictionFailure(path=path, error=str(error)))
    return images, failures


def _plan_files(
    context: PredictionContext, arguments: Sequence[Path], names: Mapping[Path, PurePath]
) -> PredictionContext:
    """Return `context` with the paths of --save and --draw for the images in `names`."""
    options = context.options
    planner = OutputPlanner(arguments, names)
    if options.save is not None:
        suffix = PREDICTORS[context.manifest.task].saved_suffix
        paths = planner.assign_paths("--save", Path(options.save), lambda image: suffix)
        context = replace(context, saved_paths=paths)
    if options.draw is not None:
        from repmaf.workflows.drawing import get_drawing_suffix

        paths = planner.assign_paths("--draw", Path(options.draw), get_drawing_suffix)
        context = replace(context, drawing_paths=paths)
    return context


def _predict_batch(
    session: Session, context: PredictionContext, images: Sequence[tuple[SourceImage, Pixels]]
) -> Iterator[AnyPrediction]:
    manifest, artifact = context.manifest, context.options.artifact
    outputs = session.run(manifest.input.prepare_inputs(np.stack([x for _, x in images])))
    shape = get_logits(outputs).shape[1:]
    if shape != manifest.outputs[0].shape:
        expected = f"the manifest has {manifest.outputs[0]}"
        if manifest.task == "classify":
            expected = f"there are {len(manifest.labels)} labels"
        raise InputError(
            f"{artifact} doesn't match its manifest: its output has shape {shape}, but {expected}. "
            "Export it again."
        )
    if not all(np.isfinite(values).all() for values in outputs.values()):
        raise ParityError(
            f"The output of {artifact} has NaN or infinity. Check it with `repmaf verify`."
        )
    for index, (source, _) in enumerate(images):
        sample = {name: values[index] for name, values in outputs.items()}
        yield PREDICTORS[manifest.task].predict_image(context, source, sample)


def _summarize_failures(report: PredictReport, manifest: Manifest) -> str:
    first_failure, *other_failures = report.failures
    message = first_failure.error
    if other_failures:
        paths = format_truncated_list(failure.path for failure in other_failures)
        message += f" {format_count(len(other_failures), 'other input')} also failed: {paths}."
    if report.predictions:
        verb = "Classified" if manifest.task == "classify" else "Processed"
        message += f" {verb} {format_count(len(report.predictions), 'other image')}."
    return message
