"""The contract of every runtime, in each precision and input kind.

A runtime that needs other hardware is skipped. With REPMAF_RUNTIMES=a,b only those are tested,
and one that can't run is a failure.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import repmaf
from repmaf.backends.registry import BACKENDS, RUNTIMES
from repmaf.backends.runtimes import load_session_class, open_session
from repmaf.backends.session import SessionOptions
from repmaf.benchmarking import runner
from repmaf.manifest.inputs import InputSpec
from repmaf.verification.parity import compute_relative_error
from support import (
    LABELS,
    NO_FOOTPRINT,
    OTHER_MODELS,
    PREPROCESSING,
    build_tiny_checkpoint,
    build_tiny_network,
    compute_logits,
    generate_color_images,
    require_format,
)

REQUIRED_RUNTIMES = os.environ.get("REPMAF_RUNTIMES", "").replace(",", " ").split()
MODEL = "repmaf-v2"
FLOAT_PRECISIONS = "fp32", "fp16"
MAX_ERRORS = {"fp32": 1e-5, "fp16": 2e-2}
INT8_ERROR = 0.05


@dataclass(frozen=True)
class ContractCase:
    runtime: str
    path: Path
    options: SessionOptions
    input: InputSpec
    model: str
    checkpoint: Path

    @property
    def is_artifact(self):
        return RUNTIMES[self.runtime].format is not None


def list_variants(runtime):
    """Return the (precision, input kind, form) tuples to test on `runtime`."""
    if runtime == "torch":
        return [("fp32", "tensor", "fused")]
    if runtime == "cuda":
        return [
            (p, "tensor", form) for p in FLOAT_PRECISIONS for form in ("training", "stock", "tuned")
        ]
    if runtime == "litert":  # Its converter is slow, and handles precision and input independently.
        return [
            ("fp32", "tensor", "fused"),
            ("fp16", "image", "fused"),
            ("int8", "tensor", "fused"),
        ]
    precisions = BACKENDS[RUNTIMES[runtime].format].precisions
    return [(p, kind, "fused") for p in precisions for kind in ("tensor", "image")]


def iterate_cases(runtime):
    """Yield the cases of `runtime`. Only models with a distinct graph get every precision."""
    yield from ((runtime, *variant, MODEL) for variant in list_variants(runtime))
    tensors = [variant for variant in list_variants(runtime) if variant[1] == "tensor"]
    for model in OTHER_MODELS:
        selected = tensors if model.startswith(("repmss", "strided")) else tensors[:1]
        for variant in selected:
            is_quick = runtime == "ort" or (variant == tensors[0] and runtime != "litert")
            yield pytest.param(
                (runtime, *variant, model), marks=() if is_quick else pytest.mark.slow
            )


@pytest.fixture(
    scope="module",
    params=[case for runtime in REQUIRED_RUNTIMES or RUNTIMES for case in iterate_cases(runtime)],
    ids="-".join,
)
def case(request, build_artifact, tmp_path_factory):
    runtime, precision, kind, form, model = request.param
    format = RUNTIMES[runtime].format
    if format and not REQUIRED_RUNTIMES:
        require_format(format)
    try:
        load_session_class(runtime)
    except repmaf.RuntimeUnavailableError as error:
        needs_hardware = RUNTIMES[runtime].is_gpu or runtime == "coreml"
        (pytest.skip if needs_hardware and not REQUIRED_RUNTIMES else pytest.fail)(str(error))
    path = checkpoint = tmp_path_factory.mktemp(runtime) / "model.pth"
    build_tiny_checkpoint(name=model).save(checkpoint)
    if format:
        path = build_artifact(format, precision, kind, model)
    options = SessionOptions(threads=1, form=form, precision=precision)
    spec = InputSpec(kind=kind, preprocessing=PREPROCESSING)
    return ContractCase(runtime, path, options, spec, model, checkpoint)


def test_session_matches_checkpoint_at_any_batch_size(case):
    generator = np.random.default_rng(0)
    batches = [
        generate_color_images(generator, generator.integers(3, size=n), (24, 20))
        for n in (1, 2, 7, 7, 70, 1)
    ]
    with open_session(case.runtime, case.path, case.options) as session:
        # All are run before any is read, which shows a result that shares a buffer.
        results = [session.run(case.input.prepare_inputs(pixels)) for pixels in batches]
        assert session.evidence == RUNTIMES[case.runtime].evidence
        assert session.device != "CPU" or not RUNTIMES[case.runtime].is_gpu
    # The last pool averages rounding errors away, and strides leave it 9 pixels of 120.
    int8 = INT8_ERROR * (2 if case.model.startswith("strided") else 1)
    for pixels, outputs in zip(batches, results, strict=True):
        assert list(outputs) == ["logits"]
        logits = outputs["logits"]
        expected = compute_logits(
            build_tiny_network(case.model).double(), PREPROCESSING.normalize_pixels(pixels)
        )
        assert logits.dtype == np.float32
        assert compute_relative_error(logits, expected) < MAX_ERRORS.get(
            case.options.precision, int8
        )


# One run times the other forms too, and timing doesn't depend on the model.
@pytest.mark.parametrize(
    "case",
    [
        (runtime, precision, kind, form, MODEL)
        for runtime in REQUIRED_RUNTIMES or RUNTIMES
        for precision, kind, form in list_variants(runtime)
        if form in ("fused", "tuned")
    ],
    ids="-".join,
    indirect=True,
)
def test_bench_times_real_runtimes_and_rejects_interpreters(case, monkeypatch):
    if case.options.precision != "fp32" or case.input.kind == "image":
        monkeypatch.setattr(runner, "measure_footprint", lambda _: NO_FOOTPRINT)
    options = {"runtime": case.runtime, "batch": 1, "seconds": 0.01, "threads": 1}
    if RUNTIMES[case.runtime].evidence != "run":
        with pytest.raises(repmaf.InputError, match="speed is not representative"):
            repmaf.bench(case.path, **options)
    else:
        report = repmaf.bench(case.path, precision=case.options.precision, **options)
        assert {entry.parity.precision for entry in report.measurements} == {case.options.precision}
        without_copies = any(not entry.host_copies for entry in report.measurements)
        assert without_copies == RUNTIMES[case.runtime].is_gpu


def test_artifact_passes_verify_inspect_and_predict(case, image_directory, split_dataset, tmp_path):
    if not case.is_artifact:
        with pytest.raises(repmaf.InputError, match="not an artifact"):
            repmaf.verify(case.path, runtime=case.runtime)
        return
    report = repmaf.verify(
        case.path, runtime=case.runtime, checkpoint=case.checkpoint, data=split_dataset
    )
    assert report.parity.precision == case.options.precision
    assert report.accuracy.agreement >= (80 if report.accuracy.gate else 100)
    assert repmaf.inspect(case.path).labels == LABELS
    assert len(repmaf.predict(case.path, image_directory, runtime=case.runtime).predictions) == 15
    build_tiny_checkpoint(seed=1).save(tmp_path / "other.pth")
    with pytest.raises(repmaf.ParityError):
        repmaf.verify(case.path, runtime=case.runtime, checkpoint=tmp_path / "other.pth")
