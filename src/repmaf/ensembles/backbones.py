"""Access to the layers of timm's ViT, DeiT and Swin, for computing each path separately."""

from typing import Any

from torch import Tensor, nn

from repmaf.errors import InputError

_BLOCK_CLASS_BY_BACKBONE_CLASS = {
    "VisionTransformer": "Block",
    "VisionTransformerDistilled": "Block",
    "SwinTransformer": "SwinTransformerBlock",
}


def validate_backbone(backbone: nn.Module) -> None:
    """Raise InputError unless `backbone` is a supported transformer with pre-norm blocks."""
    class_name = type(backbone).__name__
    if class_name not in _BLOCK_CLASS_BY_BACKBONE_CLASS:
        raise InputError(
            f"A {class_name} has no path-ensemble form. Choose a ViT, a DeiT or a Swin."
        )
    for block in get_blocks(backbone):
        if type(block).__name__ != _BLOCK_CLASS_BY_BACKBONE_CLASS[class_name]:
            raise InputError(
                f"A {type(block).__name__} has no path-ensemble form: it doesn't add an attention "
                "branch and then an FFN branch to the residual stream."
            )


def is_hierarchical(backbone: nn.Module) -> bool:
    """Return whether `backbone` has stages with patch merging between them, as Swin does."""
    return hasattr(backbone, "layers")


def get_stages(backbone: Any) -> list[Any]:
    """Return the modules of `backbone` that have `blocks`. A ViT is its own single stage."""
    return list(backbone.layers) if is_hierarchical(backbone) else [backbone]


def get_blocks(backbone: nn.Module) -> list[Any]:
    return [block for stage in get_stages(backbone) for block in stage.blocks]


def truncate_blocks(backbone: nn.Module, block_count: int) -> None:
    """Remove all but the first `block_count` blocks. Every patch-merging layer remains."""
    for stage in get_stages(backbone):
        stage.blocks = stage.blocks[: max(block_count, 0)]
        block_count -= len(stage.blocks)


def get_patch_merging(stage: Any) -> Any:
    """Return the patch-merging layer at the start of `stage`, or None."""
    merging = getattr(stage, "downsample", None)
    return None if isinstance(merging, nn.Identity) else merging


def count_head_tokens(backbone: Any) -> int | None:
    """Return the number of leading tokens that the head reads, or None if it pools all tokens."""
    if is_hierarchical(backbone) or backbone.global_pool != "token":
        return None
    return 2 if hasattr(backbone, "head_dist") else 1


def embed_patches(backbone: Any, images: Tensor) -> Tensor:
    x: Tensor = backbone.patch_embed(images)
    if not is_hierarchical(backbone):
        x = backbone.norm_pre(backbone.patch_drop(backbone._pos_embed(x)))
    return x


def apply_attention(block: Any, x: Tensor) -> Tensor:
    """Return the attention branch of `block`, without the shortcut."""
    x = block.norm1(x)
    x = block._attn(x) if hasattr(block, "_attn") else block.ls1(block.attn(x))
    path: Tensor = block.drop_path1(x)
    return path


def apply_ffn(block: Any, x: Tensor) -> Tensor:
    """Return the FFN branch of `block`, without the shortcut."""
    x = block.mlp(block.norm2(x))
    path: Tensor = block.drop_path2(block.ls2(x) if hasattr(block, "ls2") else x)
    return path


def apply_head(backbone: Any, features: Tensor, pre_logits: bool = False) -> Tensor:
    """Return the logits for `features` or, with `pre_logits`, the classifier layer's input."""
    tokens = features[:, : count_head_tokens(backbone)]
    result: Tensor = backbone.forward_head(backbone.norm(tokens), pre_logits=pre_logits)
    return result


def apply_patch_merging(
    merging: Any, stream: Tensor, paths: list[Tensor], synchronous: bool
) -> list[Tensor]:
    """Apply the layer `merging` to each of `paths`. Its input in the standard form is `stream`.

    For a fixed standard deviation, a LayerNorm is linear except for its bias, which is added to the
    first path. With `synchronous`, all paths are divided by the deviation of `stream`.
    """
    norm = merging.norm

    def center_patches(path: Tensor) -> Tensor:
        patches: Tensor = type(merging).forward(_PatchConcatenation, path)
        return patches - patches.mean(-1, keepdim=True)

    def compute_deviation(centered: Tensor) -> Tensor:
        return ((centered * centered).mean(-1, keepdim=True) + float(norm.eps)).sqrt()

    shared_deviation = compute_deviation(center_patches(stream)) if synchronous and paths else None
    results = []
    for index, centered in enumerate(map(center_patches, paths)):
        deviation = compute_deviation(centered) if shared_deviation is None else shared_deviation
        normalized = centered / deviation * norm.weight
        results.append(merging.reduction(normalized if index else normalized + norm.bias))
    return results


class _PatchConcatenation:
    """A stub of a patch-merging layer, which only concatenates each 2x2 group of patches."""

    norm = reduction = nn.Identity()
