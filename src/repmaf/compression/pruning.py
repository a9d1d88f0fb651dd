"""Structured pruning with least-squares reconstruction, without gradient steps.

Each layer of the pruned network is fitted from its actual input to the output of the corresponding
source layer, on the retained channels. This regression compensates for removed channels, branches
and blocks.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn import functional

from repmaf.compression.distillation import DistillationDataset, compute_kl_divergence
from repmaf.compression.network_config import (
    NetworkConfig,
    PrunedBlockConfig,
    build_pruned_spec,
    get_network_config,
)
from repmaf.fusion.layers import max_pool_2x2
from repmaf.models.network import Network, build_seeded_network

_RIDGE_PENALTY = 1e-3  # Relative to the mean of the Gram matrix's diagonal.
_MAX_ROWS_PER_CHUNK = 2**14
_HEAD_SAMPLE_MULTIPLIER = 6  # The head has one input vector per image, so it needs more images.

_LayerOutputs = dict[nn.Module, list[Tensor]]  # One tensor for each call of the layer.


class Pruner:
    """A pruner that fits any configuration to a source network's activations on a sample.

    Args:
        network: The network to prune. It is not modified.
        dataset: The images and the teacher's logits.
        sample_count: The number of images on which the convolutions are fitted.
    """

    @torch.no_grad()
    def __init__(self, network: Network, dataset: DistillationDataset, sample_count: int) -> None:
        self.network = network.build_stock_form().to(dataset.device)
        self.config = get_network_config(self.network)
        self._dataset = dataset
        self._sample_count = sample_count
        self._inputs = dataset.prepare_inputs(dataset.pixels[:sample_count])
        self._layer_outputs: _LayerOutputs = defaultdict(list)
        self._relu_inputs: dict[nn.Module, Tensor] = {}
        self._channel_rankings = self._rank_block_channels(self._record_activations())

    @torch.no_grad()
    def prune_to_config(self, config: NetworkConfig) -> tuple[Network, float]:
        """Return the network for `config`, and its held-out KL divergence from the teacher."""
        spec = build_pruned_spec(config, self.network)
        pruned = build_seeded_network(spec, 0).to(self._inputs.device).eval()
        feature_map = self._inputs
        for name, block_config in zip(pruned.block_names, config, strict=True):
            block = pruned.get_submodule(name)
            if block_config.after_pool:
                feature_map = max_pool_2x2(feature_map)
            feature_map = _fit_block(block, feature_map, self._select_targets(block, block_config))
        return pruned, self._fit_head(pruned)

    def _record_activations(self) -> list[Tensor]:
        """Store each layer's outputs and each ReLU's input, and return each block's output."""
        network = self.network
        hooks = [
            layer.register_forward_hook(lambda layer, _, y: self._layer_outputs[layer].append(y))
            for layer in _find_linear_layers(network).values()
        ]
        hooks += [
            relu.register_forward_pre_hook(lambda relu, x: self._relu_inputs.update({relu: x[0]}))
            for relu in (network.get_submodule(f"{name}.relu") for name in network.block_names)
        ]
        *block_outputs, _ = network.trace_outputs(self._inputs)
        for hook in hooks:
            hook.remove()
        return block_outputs

    def _rank_block_channels(self, block_outputs: list[Tensor]) -> dict[str, Tensor]:
        """Rank each block's output channels, weighted by the norms of their consumer's weights."""
        names = self.network.block_names
        rankings = {}
        for name, consumer, output in zip(names, [*names[1:], "head"], block_outputs, strict=True):
            layers = _find_linear_layers(self.network.get_submodule(consumer))
            weight_norms = next(iter(layers.values())).weight.transpose(0, 1).flatten(1).norm(dim=1)
            rankings[name] = _rank_channels(output.movedim(1, -1).flatten(0, 2) * weight_norms)
        return rankings

    def _select_targets(self, block: nn.Module, config: PrunedBlockConfig) -> _LayerOutputs:
        """Return the regression targets of each layer of `block`, one for each call."""
        source_block = self.network.get_submodule(config.source)
        channels = self._channel_rankings[config.source][: config.width]
        layers = _find_linear_layers(block)
        source_layers = _find_linear_layers(source_block)
        if layers.keys() != source_layers.keys():  # One convolution replaces all branches.
            relu_input = self._relu_inputs[source_block.get_submodule("relu")]
            return {layers["unit"]: [relu_input[:, channels]]}
        targets: _LayerOutputs = {}
        for name, layer in layers.items():
            outputs = self._layer_outputs[source_layers[name]]
            # These attention layers output hidden units, which are not pruned.
            is_hidden = name == "squeeze" or (name.endswith("gate.0") and f"{name[:-1]}2" in layers)
            targets[layer] = outputs if is_hidden else [output[:, channels] for output in outputs]
        return targets

    def _fit_head(self, pruned: Network) -> float:
        """Fit the head of `pruned` on 2/3 of a sample, and return the KL divergence on the rest."""
        device = self._inputs.device
        pixels = self._dataset.pixels[: _HEAD_SAMPLE_MULTIPLIER * self._sample_count]
        teacher_logits = torch.from_numpy(self._dataset.logits[: len(pixels)]).to(device)
        body = nn.Sequential(*list(pruned.children())[:-1], *pruned.head[:-1])
        features = torch.from_numpy(self._dataset.compute_outputs(body, pixels)).to(device)
        fit_count = max(1, len(pixels) * 2 // 3)
        classifier = pruned.get_submodule("head.linear")
        _fit_layer(classifier, [(features[:fit_count], teacher_logits[:fit_count])])
        held_out = slice(fit_count - 1, None)
        logits = classifier(features[held_out])
        return compute_kl_divergence(teacher_logits[held_out], logits).item()


def _find_linear_layers(module: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    layers = module.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, nn.Conv2d | nn.Linear)}


def _rank_channels(samples: Tensor) -> Tensor:
    """Order the columns of `samples` greedily, by the residual variance that each explains."""
    residual = torch.cov(samples.T).reshape(samples.shape[1], -1).double().cpu()
    total_variance = residual.trace().item() or 1.0
    order: list[int] = []
    for _ in range(len(residual)):
        variances = residual.diagonal().clamp_min(0) + 1e-9 * total_variance
        gains = residual.square().sum(0) / variances
        gains[order] = -1
        best = int(gains.argmax())
        order.append(best)
        residual = residual - torch.outer(residual[best], residual[best]) / variances[best]
    return torch.tensor(order)


def _fit_block(block: nn.Module, inputs: Tensor, targets: _LayerOutputs) -> Tensor:
    """Return `block(inputs)`, fitting each layer to its `targets` just before it is called."""
    layer_inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def fit_layer_before_call(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        layer_inputs[layer].append(arguments[0])
        _fit_layer(layer, list(zip(layer_inputs[layer], targets[layer], strict=False)))

    hooks = [layer.register_forward_pre_hook(fit_layer_before_call) for layer in targets]
    output: Tensor = block(inputs)
    for hook in hooks:
        hook.remove()
    return output


def _fit_layer(layer: nn.Module, pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Set the weight and bias of `layer` by ridge regression on (inputs, targets) `pairs`."""
    weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
    feature_count = weight[0].numel() + 1  # The last feature is the constant for the bias.
    moments = weight.new_zeros(feature_count, feature_count + len(weight), dtype=torch.float64)
    for inputs, targets in pairs:
        while targets.shape[2:] > inputs.shape[2:]:
            targets = max_pool_2x2(targets)  # Max-pooling commutes with the following ReLU.
        chunk_size = max(1, _MAX_ROWS_PER_CHUNK // inputs[0, 0].numel())
        chunks = zip(torch.split(inputs, chunk_size), torch.split(targets, chunk_size), strict=True)
        for x, y in chunks:
            if isinstance(layer, nn.Conv2d):
                side = layer.kernel_size[0]
                x = functional.unfold(x, side, padding=side // 2, stride=layer.stride[0]).mT
                y = y.flatten(2).mT
            rows = functional.pad(x.flatten(0, -2), (0, 1), value=1)
            moments += rows.T @ torch.cat([rows, y.flatten(0, -2)], dim=1)
    gram, cross_products = moments[:, :feature_count], moments[:, feature_count:]
    gram.diagonal()[:-1] += _RIDGE_PENALTY * gram.diagonal()[:-1].mean() + 1e-12
    solution = torch.linalg.solve(gram, cross_products).T
    weight.copy_(solution[:, :-1].view_as(weight))
    bias.copy_(solution[:, -1])
