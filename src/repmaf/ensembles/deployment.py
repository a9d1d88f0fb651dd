"""The deploy form of a path ensemble: one running sum of only the tokens that the head reads."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from repmaf.ensembles import backbones
from repmaf.ensembles.spec import EMBEDDING_PATH

if TYPE_CHECKING:
    from repmaf.ensembles.model import Ensemble


class DeployedEnsemble(nn.Module):
    """A copy of `ensemble` without the computations that its logits don't depend on.

    A path is also an input of later blocks, so only the last path's scale folds into its weights.
    """

    def __init__(self, ensemble: "Ensemble") -> None:
        super().__init__()
        self.spec = ensemble.spec
        self.backbone = copy.deepcopy(ensemble.backbone).eval()
        self.scales = copy.deepcopy(ensemble.scales)
        self._path_names = set(ensemble.block_by_path)
        self._head_token_count = backbones.count_head_tokens(self.backbone)
        last_path, self._depth = list(ensemble.block_by_path.items())[-1]
        # Each block has two sublayers: its attention and its FFN.
        self._sublayer_count = 2 * self._depth
        if self.spec.get_path_names(self._depth)[1] != last_path:
            self._sublayer_count -= 1
        # The shared deviation of each patch merging depends on every block before it.
        early_stages = backbones.get_stages(self.backbone)[:-1]
        early_block_count = sum(len(stage.blocks) for stage in early_stages)
        if self.spec.is_synchronous and self._depth <= early_block_count:
            self._depth = early_block_count
            self._sublayer_count = 2 * early_block_count
        backbones.truncate_blocks(self.backbone, self._depth)
        blocks = backbones.get_blocks(self.backbone)
        for block in blocks:
            _fold_layer_scales(block)
        self._fold_last_scale(blocks[-1], last_path)
        if self._sublayer_count % 2:
            del blocks[-1].mlp, blocks[-1].norm2
        if self._head_token_count and _is_standard_attention(blocks[-1].attn):
            blocks[-1].attn = _LeadingTokenAttention(blocks[-1].attn, self._head_token_count)

    def forward(self, images: Tensor) -> Tensor:
        stream = backbones.embed_patches(self.backbone, images)
        # One running sum or, in the asynchronous form, one term per path.
        terms = self._accumulate_path([], EMBEDDING_PATH, stream)
        block_number = 0
        for stage in backbones.get_stages(self.backbone):
            merging = backbones.get_patch_merging(stage)
            if merging is not None:
                terms = backbones.apply_patch_merging(
                    merging, stream, terms, self.spec.is_synchronous
                )
                stream = merging(stream)
            for block in stage.blocks:
                block_number += 1
                stream, terms = self._run_block(block, block_number, stream, terms)
        return backbones.apply_head(self.backbone, sum(terms[1:], terms[0]) if terms else stream)

    def _run_block(
        self, block: Any, block_number: int, stream: Tensor, terms: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        attention_name, ffn_name = self.spec.get_path_names(block_number)
        attention = backbones.apply_attention(block, stream)
        if block_number == self._depth:
            stream = self._select_head_tokens(stream)
            attention = self._select_head_tokens(attention)
        if block_number <= self.spec.no_shortcuts:
            return backbones.apply_ffn(block, attention), terms
        if 2 * block_number > self._sublayer_count:
            return stream, self._accumulate_path(terms, attention_name, attention)
        stream = stream + attention
        ffn = backbones.apply_ffn(block, stream)
        stream = stream + ffn
        if self.spec.is_split:
            terms = self._accumulate_path(terms, attention_name, attention)
            return stream, self._accumulate_path(terms, ffn_name, ffn)
        path = self._select_head_tokens(attention) + self._select_head_tokens(ffn)
        return stream, self._accumulate_path(terms, attention_name, path)

    def _accumulate_path(self, terms: list[Tensor], name: str, path: Tensor) -> list[Tensor]:
        if self.spec.is_plain_sum or name not in self._path_names:
            return terms  # For a plain sum, the head reads the residual stream.
        path = self._select_head_tokens(path)
        if name in self.scales:
            path = path * self.scales[name]
        return [terms[0] + path] if terms and self.spec.is_synchronous else [*terms, path]

    def _select_head_tokens(self, x: Tensor) -> Tensor:
        return x[:, : self._head_token_count] if self._head_token_count else x

    def _fold_last_scale(self, block: Any, path_name: str) -> None:
        """Fold the scale of `path_name` if that path is one layer's output, with one consumer."""
        is_in_last_stage = block in backbones.get_stages(self.backbone)[-1].blocks
        ends_stream = is_in_last_stage or not self.spec.is_synchronous
        layer = block.attn.proj if self._sublayer_count % 2 else getattr(block.mlp, "fc2", None)
        if self.spec.scale and self.spec.is_split and ends_stream and isinstance(layer, nn.Linear):
            _scale_outputs(layer, self.scales.pop(path_name))


class _LeadingTokenAttention(nn.Module):
    """timm's attention, with queries for only the first `token_count` tokens."""

    def __init__(self, attention: Any, token_count: int) -> None:
        super().__init__()
        self._token_count = token_count
        self._head_count = attention.num_heads
        width = attention.qkv.out_features // 3
        self.queries = _slice_linear(attention.qkv, slice(width))
        self.keys = _slice_linear(attention.qkv, slice(width, 2 * width))
        self.values = _slice_linear(attention.qkv, slice(2 * width, 3 * width))
        self.q_norm = attention.q_norm
        self.k_norm = attention.k_norm
        self.proj = attention.proj

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            projection.unflatten(-1, (self._head_count, -1)).transpose(1, 2)
            for projection in (
                self.queries(x[:, : self._token_count]),
                self.keys(x),
                self.values(x),
            )
        )
        attended = functional.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v)
        result: Tensor = self.proj(attended.transpose(1, 2).flatten(2))
        return result


def _is_standard_attention(attention: Any) -> bool:
    optional_layers = getattr(attention, "gate", None), getattr(attention, "norm", None)
    return type(attention).__name__ == "Attention" and all(
        layer is None or isinstance(layer, nn.Identity) for layer in optional_layers
    )


def _slice_linear(layer: nn.Linear, rows: slice) -> nn.Linear:
    """Return a copy of `layer` with only the output features in `rows`."""
    sliced = copy.deepcopy(layer)
    for name, parameter in layer.named_parameters():
        setattr(sliced, name, nn.Parameter(parameter.detach()[rows].clone()))
    sliced.out_features = len(sliced.weight)
    return sliced


def _fold_layer_scales(block: Any) -> None:
    for name, layer in (("ls1", block.attn.proj), ("ls2", getattr(block.mlp, "fc2", None))):
        gamma = getattr(getattr(block, name, None), "gamma", None)
        if gamma is not None and isinstance(layer, nn.Linear):
            _scale_outputs(layer, gamma)
            setattr(block, name, nn.Identity())


@torch.no_grad()
def _scale_outputs(layer: nn.Linear, scale: Tensor) -> None:
    for parameter in layer.parameters():
        parameter.movedim(0, -1).mul_(scale)
