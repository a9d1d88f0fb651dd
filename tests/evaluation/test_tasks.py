"""The task of a model, and the notes and logging of loading a checkpoint."""

import logging
from pathlib import Path
from typing import get_args

import pytest
import timm
import torch
from torch import nn

import own_models
import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.evaluation.tasks import TASKS
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.types import Task
from repmaf.utils.suppression import suppress_library_output
from support import ROOT

EMBEDDING_OPTIONS = {"model": f"{own_models.__file__}:build_embedding", "input_size": (8, 8)}


def open_checkpoint(source=None, model=None, example=None, **options):
    return resolve_checkpoint(source, CheckpointOptions(model=model, **options), example)


@pytest.mark.parametrize(
    ("task", "output", "labels"), [(None, "output", ()), ("classify", "logits", ("0", "1"))]
)
def test_verify_reads_task_from_manifest(task, output, labels, tmp_path):
    path = repmaf.export(output=tmp_path / "a.onnx", task=task, **EMBEDDING_OPTIONS).path
    manifest = read_manifest(path)
    assert ([x.name for x in manifest.outputs], manifest.labels) == ([output], labels)
    assert repmaf.verify(path, **EMBEDDING_OPTIONS).passed
    with pytest.raises(repmaf.InputError, match="was exported with --task"):
        repmaf.verify(path, task="generic" if task else "classify", **EMBEDDING_OPTIONS)


def test_task_table_covers_every_option_value():
    assert tuple(TASKS) == get_args(Task)


def test_labels_imply_classification(tmp_path):
    labels = tmp_path / "labels.txt"
    labels.write_text("cat\ndog\n")
    assert open_checkpoint(labels=labels, **EMBEDDING_OPTIONS).labels == ("cat", "dog")
    with pytest.raises(repmaf.InputError, match="task is generic"):
        open_checkpoint(labels=labels, task="generic", **EMBEDDING_OPTIONS)


@pytest.mark.parametrize("task", ["classify", "generic"])
def test_saved_checkpoint_keeps_task(task, tmp_path):
    expected = open_checkpoint(task=task, **EMBEDDING_OPTIONS)
    expected.save(tmp_path / "a.pth")
    actual = repmaf.load_checkpoint(tmp_path / "a.pth", model=EMBEDDING_OPTIONS["model"])
    assert actual.labels == expected.labels
    actual_specs = actual.model.get_output_specs(actual.preprocessing)
    assert actual_specs == expected.model.get_output_specs(expected.preprocessing)


@pytest.mark.parametrize(
    ("class_count", "task", "label_count"), [(5, None, 5), (0, None, 0), (5, "generic", 0)]
)
def test_timm_model_is_classifier_if_it_has_head(class_count, task, label_count):
    arguments = {"pretrained": False, "num_classes": class_count}
    options = {"model_args": arguments, "input_size": (32, 32), "task": task}
    assert len(open_checkpoint(model="timm:test_resnet", **options).labels) == label_count


def test_timm_instance_with_replaced_head_is_generic():
    module = timm.create_model("test_resnet", num_classes=5)
    example = torch.zeros(1, 3, 32, 32)
    assert len(open_checkpoint(module, example=example).labels) == 5
    module.fc = nn.Identity()
    assert open_checkpoint(module, example=example).labels == ()


def test_resolve_checkpoint_rejects_task_that_contradicts_model(checkpoint):
    with pytest.raises(repmaf.InputError, match="networks are classifiers"):
        open_checkpoint(checkpoint, task="generic")
    with pytest.raises(repmaf.InputError, match=r"returns output: float32 \[batch, 2, 6, 6\]"):
        open_checkpoint(nn.Conv2d(3, 2, 3), input_size=(8, 8), task="classify")


def test_overridden_size_or_resize_adds_note(checkpoint):
    size = repmaf.load_checkpoint(checkpoint).preprocessing.size
    assert open_checkpoint(checkpoint, input_size=size, resize="stretch").notes == ()
    size_note, resize_note = open_checkpoint(checkpoint, input_size=(40, 44), resize="pad").notes
    assert f"is 40x44, but the checkpoint's is {size[0]}x{size[1]}" in size_note
    assert "--resize" in resize_note


def test_ensemble_no_scale_clears_scale_from(tmp_path):
    source = ROOT / "tests/stored/checkpoint-v1-ensemble.pth"
    scaled = repmaf.ensemble(source, tmp_path / "a.pth", scale=True, scale_from=0.5)
    spec = repmaf.ensemble(scaled.path, tmp_path / "b.pth", scale=False).spec
    assert (spec.scale, spec.scale_from) == (False, None)


def test_factory_does_not_change_root_log_level(tmp_path):
    source = Path(own_models.__file__).read_text()
    factory_path = tmp_path / "net.py"
    factory_path.write_text(f"import logging\nlogging.root.setLevel(20)\n{source}")
    level = logging.root.level
    open_checkpoint(model=f"{factory_path}:build_embedding", input_size=(8, 8))
    assert logging.root.level == level


def test_suppress_library_output_silences_other_loggers_at_info_level(monkeypatch):
    logger = logging.getLogger("onnx_ir.passes")
    monkeypatch.setattr(logging.root, "level", logging.INFO)
    with suppress_library_output("torch"):
        assert not logger.isEnabledFor(logging.WARNING)
    assert logger.isEnabledFor(logging.INFO)
    monkeypatch.undo()
    logging.root.setLevel(logging.root.level)  # Clears the loggers' cached levels.
