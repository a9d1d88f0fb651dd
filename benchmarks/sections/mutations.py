"""The mutation benchmark: how many injected faults `repmaf verify` detects with probes alone."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image

import repmaf
from repmaf.backends.artifacts import read_manifest, store_manifest
from repmaf.backends.registry import BACKENDS
from repmaf.backends.runtimes import get_default_runtime, open_session
from repmaf.backends.session import SessionOptions
from repmaf.manifest.tensors import INPUT_NAME
from repmaf.types import Precision
from sections import mutation_models as models
from sections.inputs import Inputs, Rows
from sections.mutation_faults import MODEL_FAULTS, SCALE_FAULT, inject_fault, sample_fault

MIN_CHANGED_FRACTION = 0.01  # A fault that changes this fraction of the predictions is harmful.
MODEL_TYPES = models.Classifier, models.Detector, models.Segmenter
# TensorRT is excluded: without a GPU, its engines can't be verified.
VARIANTS = [(x, p) for x in ("onnx", "litert", "ncnn", "coreml") for p in BACKENDS[x].precisions]
_MAX_ATTEMPTS = 100


@dataclass(frozen=True)
class Mutation:
    """One injected fault, and whether `verify` detected it."""

    task: str
    format: str
    precision: Precision
    kind: str
    changed_fraction: float  # Of the predictions.
    is_detected: bool
    is_detected_on_other_cpu: bool  # With the tolerance that INT8 has on another CPU.
    error_ratio: float  # The parity error divided by the tolerance.


def run_mutations(
    directory: Path,
    variants: Sequence[tuple[str, Precision]],
    fault_count: int,
    seed: int,
    step_count: int = 800,
    image_count: int = 400,
) -> Iterator[Mutation]:
    """Inject `fault_count` faults into each task's artifact of each variant, and verify them.

    INT8, which only the classifier has, gets three times as many faults.
    """
    rng = np.random.default_rng(seed)
    test_set = models.generate_dead_leaves_images(image_count, seed + 1)
    data = _write_dataset(
        directory / "data", models.generate_dead_leaves_images(3 * image_count, seed + 2)
    )
    for model_type in MODEL_TYPES:
        model = models.train_model(model_type, step_count, seed)
        is_classifier = model_type is models.Classifier
        source = repmaf.export(
            model,
            directory / "source.onnx",
            input_size=(models.IMAGE_SIDE, models.IMAGE_SIDE),
            mean=models.MEAN,
            std=models.STD,
            task="classify" if is_classifier else "generic",
        ).path
        for format, precision in variants:
            if precision == "int8" and not is_classifier:
                continue
            artifact, graph = _export_variant(source, format, precision, data, directory)
            expected = _compute_outputs(artifact, format, test_set)
            for kind in _list_fault_kinds(precision, fault_count):
                mutant, actual = _sample_mutant(artifact, format, kind, model, graph, test_set, rng)
                is_detected, error_ratio = _verify_mutant(mutant)
                yield Mutation(
                    model_type.__name__.lower(),
                    format,
                    precision,
                    kind,
                    model.compute_changed_fraction(actual, expected),
                    is_detected,
                    _verify_without_replay_check(mutant) if precision == "int8" else is_detected,
                    error_ratio,
                )


def measure_detection_rates(inputs: Inputs) -> Rows:
    """Yield the detection rate of harmful faults by task, format, precision and kind."""
    results = list(
        run_mutations(inputs.work_directory / "mutations", VARIANTS, fault_count=30, seed=2027)
    )
    yield "faults", "planted", "change 1% or more", "caught", "caught at another CPU's tolerance"
    groups: dict[str, list[Mutation]] = {}
    for attribute in ("task", "format", "precision", "kind"):
        for result in results:
            groups.setdefault(getattr(result, attribute), []).append(result)
    for name, group in {**groups, "**all**": results}.items():
        harmful = [x for x in group if x.changed_fraction >= MIN_CHANGED_FRACTION]
        counts = (
            sum(x.is_detected for x in harmful),
            sum(x.is_detected_on_other_cpu for x in harmful),
        )
        yield name, len(group), len(harmful), *(f"{x} ({x / len(harmful):.1%})" for x in counts)


def _list_fault_kinds(precision: Precision, fault_count: int) -> list[str]:
    kinds = list(MODEL_FAULTS)
    if precision == "int8":
        kinds += [SCALE_FAULT] * len(MODEL_FAULTS)
        fault_count *= 3
    return list(islice(cycle(kinds), fault_count))


def _write_dataset(directory: Path, scenes: models.Scenes) -> Path:
    for index, (pixels, label) in enumerate(zip(scenes.pixels, scenes.labels, strict=True)):
        (directory / str(int(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.numpy()).save(directory / str(int(label)) / f"{index}.png")
    return directory


def _export_variant(
    source: Path, format: str, precision: Precision, data: Path, directory: Path
) -> tuple[Path, onnx.ModelProto]:
    """Return the artifact, alone in its directory, and an ONNX graph with the same constants."""
    shutil.rmtree(directory / "correct", ignore_errors=True)
    path = directory / "correct" / f"model{BACKENDS[format].suffixes[0]}"
    options = {"precision": precision}
    if precision == "int8":
        options |= {"data": data, "max_drop": 5}
        if BACKENDS[format].int8.symmetric:  # Only TensorRT's export keeps a symmetric graph.
            repmaf.export(source, directory / "int8.engine", format="tensorrt", **options)
            graph_path = directory / "int8.engine.onnx"
            return repmaf.export(graph_path, path, format=format).path, onnx.load(graph_path)
        graph_path = repmaf.export(source, directory / "int8.onnx", form="plain", **options).path
        if BACKENDS[format].stores_onnx_graph:
            options["form"] = "plain"
        return repmaf.export(source, path, format=format, **options).path, onnx.load(graph_path)
    return repmaf.export(source, path, format=format, **options).path, onnx.load(source)


def _sample_mutant(
    artifact: Path,
    format: str,
    kind: str,
    model: models.TaskModel,
    graph: onnx.ModelProto,
    test_set: models.Scenes,
    rng: np.random.Generator,
) -> tuple[Path, torch.Tensor]:
    """Return a faulty copy that still loads, and its outputs."""
    mutant = artifact.parent.with_name("mutant") / artifact.name
    for _ in range(_MAX_ATTEMPTS):
        shutil.rmtree(mutant.parent, ignore_errors=True)
        shutil.copytree(artifact.parent, mutant.parent)
        if inject_fault(mutant, sample_fault(kind, model, graph, rng)):
            try:
                return mutant, _compute_outputs(mutant, format, test_set)
            except repmaf.InputError:  # LiteRT rejects a scale that contradicts the bias's.
                continue
    raise RuntimeError(
        f"Injecting a fault of kind {kind!r} into {artifact} failed {_MAX_ATTEMPTS} times."
    )


def _compute_outputs(path: Path, format: str, scenes: models.Scenes) -> torch.Tensor:
    with open_session(get_default_runtime(format), path, SessionOptions(threads=1)) as session:
        (output,) = session.run({INPUT_NAME: scenes.inputs.numpy()}).values()
    return torch.from_numpy(output)


def _verify_mutant(path: Path) -> tuple[bool, float]:
    """Return whether `verify` fails on `path`, and its parity error divided by the tolerance."""
    try:
        report = repmaf.verify(path, threads=1)
    except repmaf.ParityError as error:
        report = error.report
        assert not report.parity.passed, "the hash check failed, but the parity check passed"
    return not report.passed, report.parity.error / report.parity.tolerance


def _verify_without_replay_check(path: Path) -> bool:
    manifest = read_manifest(path)
    quantization = manifest.quantization.copy_with(kernels_sha256="")
    store_manifest(path, manifest.copy_with(quantization=quantization))
    return _verify_mutant(path)[0]


SECTIONS = {"mutations": measure_detection_rates}
