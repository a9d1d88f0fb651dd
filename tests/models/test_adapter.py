"""The contract of `ModelAdapter`, for each of its implementations."""

import pytest
import torch

import own_models
import repmaf
from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.ensembles.conversion import convert_to_ensemble
from repmaf.options.checkpoint import CheckpointOptions
from support import TINY_VIT, build_tiny_checkpoint

CLASSIFIERS = ["network", "timm", "ensemble"]


def build_checkpoint(kind):
    if kind == "network":
        return build_tiny_checkpoint()
    if kind == "generic":
        return resolve_checkpoint(own_models.Detector(), CheckpointOptions())
    arguments = TINY_VIT | {"pretrained": False, "num_classes": 3}
    options = CheckpointOptions(model="timm:deit_tiny_patch16_224", model_args=arguments)
    checkpoint = resolve_checkpoint(None, options)
    return convert_to_ensemble(checkpoint, {"scale": True}) if kind == "ensemble" else checkpoint


def build_inputs(checkpoint):
    inputs = checkpoint.model.get_input_spec(checkpoint.preprocessing).build_example_inputs(2)
    return [torch.from_numpy(values) for values in inputs.values()]


@pytest.mark.parametrize("kind", [*CLASSIFIERS, "generic"])
def test_compute_outputs_matches_output_specs_and_trace(kind):
    checkpoint = build_checkpoint(kind)
    model = checkpoint.model.build_reference_form()
    inputs = build_inputs(checkpoint)
    outputs = model.compute_outputs(*inputs)
    specs = model.get_output_specs(checkpoint.preprocessing)
    assert [(name, x.shape[1:]) for name, x in outputs.items()] == [
        (spec.name, spec.shape) for spec in specs
    ]
    assert (list(outputs) == ["logits"]) == (model.task == "classify")
    traced_outputs = model.trace_outputs(*inputs)[len(model.block_names) :]
    torch.testing.assert_close(traced_outputs, list(outputs.values()))


@pytest.mark.parametrize("kind", ["network", "generic"])
def test_compute_outputs_compiles_to_one_graph(kind):
    checkpoint = build_checkpoint(kind)
    model = checkpoint.model.build_stock_form()
    inputs = build_inputs(checkpoint)
    compiled = torch.compile(model.compute_outputs, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), model.compute_outputs(*inputs))


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_rebuild_changes_only_shapes_of_head_keys(kind):
    checkpoint = build_checkpoint(kind)
    model = checkpoint.model
    rebuilt = model.rebuild_model(7, current_class_count=len(checkpoint.labels), seed=0)
    original_shapes = {key: x.shape for key, x in model.state_dict().items()}
    changed = [key for key, x in rebuilt.state_dict().items() if x.shape != original_shapes[key]]
    assert changed == model.get_head_keys()
    assert set(changed) <= set(model.get_readout_keys()) <= dict(model.named_parameters()).keys()


def test_rebuild_rejects_generic_model():
    with pytest.raises(repmaf.InputError, match="returns a row of logits"):
        build_checkpoint("generic").model.rebuild_model(7, current_class_count=0, seed=0)
