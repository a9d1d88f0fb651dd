"""End-to-end compression. Rounds are limited by step count, so machine speed has no effect."""

import itertools
import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest
import torch

import repmaf
from repmaf.compression import candidate_evaluator, distillation, search
from repmaf.compression.candidate_evaluator import CandidateEvaluator
from repmaf.compression.network_config import describe_network
from repmaf.compression.search import CompressionSearch
from repmaf.exporting.tracing import trace_to_onnx
from repmaf.manifest.inputs import InputSpec
from support import PREPROCESSING

MEASURE_SPEEDUP = CandidateEvaluator._measure_speedup


@pytest.fixture(autouse=True)
def _deterministic_search(monkeypatch):
    # Spin-waiting threads are very slow when other test processes occupy the cores.
    monkeypatch.setattr("repmaf.compression.command.resolve_thread_count", lambda requested: 1)
    monkeypatch.setattr(search, "_IMAGES_PER_ROUND_RANGE", (7000, 7000))
    monkeypatch.setattr(search, "_AGGRESSIVE_LATENCY_RATIO", 0.6)
    monkeypatch.setattr(search, "_EARLY_STOP_FRACTIONS", ())
    # Timings on a shared machine are too noisy to rank such small models, so rank them by size.
    monkeypatch.setattr(
        CandidateEvaluator, "_measure_speedup", lambda self, model, batch_size: 1e5 / len(model)
    )


def limit_round_count(monkeypatch, max_count):
    start_round = CompressionSearch._start_round

    def start_round_within_limit(self):
        return start_round(self) if len(self.state.rounds) < max_count else None

    monkeypatch.setattr(CompressionSearch, "_start_round", start_round_within_limit)


def interrupt_at_step(monkeypatch, step_index):
    run_step = distillation.Distiller.run_step
    counter = itertools.count()

    def run_step_or_interrupt(self, schedule_fraction):
        if next(counter) == step_index:
            raise KeyboardInterrupt
        return run_step(self, schedule_fraction)

    monkeypatch.setattr(distillation.Distiller, "run_step", run_step_or_interrupt)


def test_compress_writes_fastest_candidate_within_max_drop(
    cli, trained_checkpoint, digit_dataset, tmp_path, monkeypatch
):
    limit_round_count(monkeypatch, 2)
    data = shutil.copytree(digit_dataset, tmp_path / "data")
    output = tmp_path / "out/small.pth"
    for image in list(data.glob("train/*/*.png")):  # Distillation needs no labels.
        image.rename(data / "train" / image.name)
    for directory in list(data.glob("train/?")):
        directory.rmdir()
    options = "--max-drop", 10, "--no-flip", "--json", tmp_path / "report.json"
    outcome = cli("compress", trained_checkpoint, "--data", data, "-o", output, *options)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (outcome.code, list(output.parent.iterdir())) == (0, [output])
    passed = [candidate for candidate in report["candidates"] if candidate["passed"]]
    assert len(report["candidates"]) == 2
    assert report["chosen"] == max(passed, key=lambda candidate: candidate["speedup"])
    assert all(candidate["shape"] in outcome.out for candidate in report["candidates"])
    assert describe_network(repmaf.load_checkpoint(output).model) == report["chosen"]["shape"]
    assert output.stat().st_size < trained_checkpoint.stat().st_size * 0.7
    # The reported accuracy equals that of a subsequent INT8 export.
    exported = repmaf.export(output, precision="int8", data=data, max_drop=5)
    assert exported.int8.gate.after == report["gate"]["after"]


def test_compress_resumes_after_interrupt(
    cli, trained_checkpoint, digit_dataset, tmp_path, monkeypatch
):
    output = tmp_path / "small.pth"
    command = (
        "compress",
        trained_checkpoint,
        "--data",
        digit_dataset,
        "-o",
        output,
        "--max-drop",
        10,
        "--no-flip",
    )
    with monkeypatch.context() as patch:
        interrupt_at_step(patch, 30)
        outcome = cli(*command)
    assert (outcome.code, output.exists()) == (130, False)
    assert "resumes from" in outcome.err
    assert "another checkpoint, data or options" in cli(*command[:-1]).err

    # The first round resumes and finishes, and the second is interrupted.
    interrupt_at_step(monkeypatch, 100)
    outcome = cli(*command)
    assert outcome.code == 0
    assert "The search was interrupted" in outcome.out
    assert repmaf.load_checkpoint(output).model.spec.pruned


def test_compress_exits_1_when_no_candidate_passes(
    cli, trained_checkpoint, digit_dataset, tmp_path, monkeypatch
):
    limit_round_count(monkeypatch, 1)
    monkeypatch.setattr(distillation, "_MUON_LEARNING_RATE", 3)
    monkeypatch.setattr(CandidateEvaluator, "_measure_speedup", MEASURE_SPEEDUP)
    monkeypatch.setattr(search, "_EARLY_STOP_FRACTIONS", (0.1,))
    output = tmp_path / "small.pth"
    output.write_bytes(b"earlier")
    outcome = cli(
        "compress", trained_checkpoint, "--data", digit_dataset, "-o", output, "--json", "-"
    )
    assert (outcome.code, output.read_bytes()) == (1, b"earlier")
    (candidate,) = json.loads(outcome.out)["candidates"]
    assert not candidate["passed"]
    assert 0.1 < candidate["speedup"] < 100  # Measured, but the result doesn't depend on it.
    assert candidate["images"] < 7000  # The round stopped early, because its drop was too large.


def test_measure_speedup_ranks_narrower_model_as_faster(monkeypatch):
    """Use a teacher with over 200x the multiplications, so that load can't reverse the order."""
    monkeypatch.setattr(candidate_evaluator, "_TIMING_SECONDS", 0.1)
    spec = InputSpec(kind="tensor", preprocessing=PREPROCESSING)
    teacher, student = (
        trace_to_onnx(repmaf.build_model("vgg", widths=[width], depths=[3]).eval(), spec)
        for width in (256, 4)
    )
    evaluator = CandidateEvaluator(
        ir.from_proto(teacher),
        spec,
        [spec.build_example_inputs(2)],
        [],
        np.zeros((0, 10)),
        1,
        threads=1,
    )
    assert MEASURE_SPEEDUP(evaluator, student.SerializeToString(), 16) > 2


def test_diverged_round_is_reported_and_its_updates_are_discarded(
    trained_checkpoint, digit_dataset, tmp_path, monkeypatch
):
    limit_round_count(monkeypatch, 1)
    monkeypatch.setattr(
        CompressionSearch,
        "_choose_first_target",
        lambda self, _: self._predict_network_latency(self.teacher) * 0.8,
    )
    monkeypatch.setattr(distillation, "_MUON_LEARNING_RATE", 1e30)
    report = repmaf.compress(trained_checkpoint, digit_dataset, tmp_path / "a.pth", max_drop=90)
    assert any("Distillation diverged at step" in note for note in report.notes)
    weights = repmaf.load_checkpoint(report.path).model.parameters()
    assert torch.nn.utils.get_total_norm(weights) < 1e4


def test_non_finite_teacher_logits_are_rejected(
    cli, trained_checkpoint, digit_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "repmaf.compression.teacher.get_logits",
        lambda outputs: np.full_like(outputs["logits"], np.inf),
    )
    outcome = cli("compress", trained_checkpoint, "--data", digit_dataset, "-o", tmp_path / "a.pth")
    assert (outcome.code, list(tmp_path.iterdir())) == (2, [])
    assert "logits are NaN or infinite" in outcome.err


@pytest.mark.slow
def test_round_stops_early_when_accuracy_recovers(
    trained_checkpoint, digit_dataset, tmp_path, monkeypatch
):
    limit_round_count(monkeypatch, 1)
    monkeypatch.setattr(search, "_EARLY_STOP_FRACTIONS", (0.1,))
    report = repmaf.compress(trained_checkpoint, digit_dataset, tmp_path / "a.pth", max_drop=90)
    assert 700 < report.chosen.images < 7000


@pytest.mark.slow
def test_search_starts_no_round_after_time_limit(trained_checkpoint, digit_dataset, tmp_path):
    with pytest.raises(repmaf.ParityError) as raised:
        repmaf.compress(
            trained_checkpoint, digit_dataset, tmp_path / "a.pth", minutes=0.1, max_drop=0
        )
    assert len(raised.value.report.candidates) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--minutes", "0"], "--minutes must be"),
        (["--max-drop", "-1"], "--max-drop must be"),
        (["-o", "small.onnx"], "must end in .pth"),
        (["-o", "SAME"], "is an input"),
        ([], "don't each match"),
    ],
)
def test_compress_rejects_invalid_input(cli, checkpoint, digit_dataset, options, message):
    options = [checkpoint if option == "SAME" else option for option in options]
    outcome = cli("compress", checkpoint, "--data", digit_dataset, *options)
    assert outcome.code == 2
    assert message in outcome.err
