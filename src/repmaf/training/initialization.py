"""The initial model of a new run: seeded random weights, or those of another checkpoint."""

import torch
from torch import nn

from repmaf.checkpoints.format import Checkpoint
from repmaf.data.labels import find_matching_labels
from repmaf.models.adapter import ModelAdapter
from repmaf.models.network import Network, build_seeded_network
from repmaf.models.spec import ModelSpec
from repmaf.training.datasets import Dataset
from repmaf.training.distributed import DistributedContext
from repmaf.training.model_selection import select_model_spec
from repmaf.training.recipe import Recipe
from repmaf.utils.user_code import translate_user_errors

_IDENTITY_GAIN = 0.58  # The norm of a random kernel's row, so that the identity has the same norm.


def build_initial_network(recipe: Recipe, dataset: Dataset, context: DistributedContext) -> Network:
    """Return the network that `recipe` specifies or the default for `dataset`.

    The weights are initialized from `recipe.seed`.
    """
    spec = _resolve_model_spec(recipe, dataset, context)
    network = build_seeded_network(spec, recipe.seed)
    if spec.architecture.block == "vgg" and recipe.optimizer == "muon":
        _add_identity_to_kernels(network)
    return network


def build_fine_tuning_model(
    checkpoint: Checkpoint, labels: tuple[str, ...], seed: int
) -> ModelAdapter:
    """Return the model of `checkpoint` with a classifier head for `labels`.

    A class that `checkpoint` also has keeps its row of the head. The row of a new class is zero.
    """
    model = checkpoint.model.rebuild_model(
        len(labels), current_class_count=len(checkpoint.labels), seed=seed
    )
    weights = checkpoint.model.state_dict()
    source_rows = [
        matches[0] if len(matches) == 1 else -1
        for matches in find_matching_labels(labels, checkpoint.labels)
    ]
    for key in checkpoint.model.get_head_keys():
        zero_row = torch.zeros_like(weights[key][:1])
        weights[key] = torch.cat([weights[key], zero_row])[source_rows]
    with translate_user_errors(f"load the weights into {model.name} with {len(labels)} classes"):
        model.load_state_dict(weights)
    return model


def _resolve_model_spec(recipe: Recipe, dataset: Dataset, context: DistributedContext) -> ModelSpec:
    input_size = dataset.preprocessing.size
    class_count = len(dataset.labels)
    if not recipe.selects_model:
        spec = recipe.build_model_spec().adapt_to_input_size(input_size)
        return ModelSpec.parse({**dict(spec), "classes": class_count}, "model")
    device = context.device
    worker_count = context.world_size * (1 if device.type == "cuda" else torch.get_num_threads())
    return context.run_on_main_process(
        lambda: select_model_spec(
            len(dataset.train), input_size, class_count, device, worker_count, recipe.minutes
        )
    )


def _add_identity_to_kernels(network: Network) -> None:
    """Add an identity to each 3x3 kernel, so that a network without shortcuts converges faster."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
            module.weight.detach()[:, :, 1, 1].diagonal().add_(_IDENTITY_GAIN)
