"""The public `repmaf.fuse`, and the fusion rules of the built-in networks."""

from collections.abc import Sequence
from typing import TypeVar, cast, overload

from torch import Tensor, nn

from repmaf.errors import InputError
from repmaf.fusion import module_pass
from repmaf.fusion.algebra import add_kernels
from repmaf.fusion.fusing import SelfFusingModule, fuse_with_example, fuse_with_rules
from repmaf.fusion.layers import BranchSum, LinearChain
from repmaf.fusion.report import FusionReport
from repmaf.models.adapter import ModelAdapter
from repmaf.models.blocks import BiRepVGGBlock, RepMAFBlock, VGGBlock
from repmaf.models.fused_blocks import FusedRepMAFBlock

Model = TypeVar("Model", bound=nn.Module)


@overload
def fuse(model: Model) -> tuple[Model, FusionReport]: ...
@overload
def fuse(
    model: nn.Module, example: Tensor | Sequence[Tensor]
) -> tuple[nn.Module, FusionReport]: ...
def fuse(
    model: nn.Module, example: Tensor | Sequence[Tensor] | None = None
) -> tuple[nn.Module, FusionReport]:
    """Fuse the linear branches and batch normalizations of a model into single layers.

    Args:
        model: Any module. It is not modified.
        example: One input batch, or one for each input. If it is set, any model is fused from its
            graph, and the result takes inputs of those shapes at any batch size. repmaf's own
            networks need no example.

    Returns:
        A new model in eval mode whose outputs equal those of `model` in eval mode, and a report of
        the fused and unfused layers.

    Raises:
        InputError: If `example` is missing or invalid, or the graph can't be captured.
    """
    if isinstance(model, ModelAdapter):
        model = model.get_root_module()
    if isinstance(model, SelfFusingModule):
        return model.fuse()
    if example is not None:
        return fuse_with_example(model, example)
    if not any(map(_has_fusion_rule, model.modules())):
        raise InputError("Fusing your own model needs an example input: fuse(model, example).")
    return fuse_with_rules(model, module_pass.fold_branches, _simplify_block)


def fuse_branches_only(model: Model) -> Model:
    """Fold the branches and BNs of `model`, and keep each block's order of operations."""
    return cast(Model, fuse_with_rules(model, module_pass.fold_branches)[0])


def _has_fusion_rule(module: nn.Module) -> bool:
    has_blocks = isinstance(module, ModelAdapter) and bool(module.block_names)
    return has_blocks or isinstance(module, BranchSum | LinearChain)


def _simplify_block(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.Dropout):
        return nn.Identity()
    if isinstance(module, RepMAFBlock):
        return FusedRepMAFBlock(module)
    if isinstance(module, BiRepVGGBlock) and not module.coarse:
        paths = module.first, module.second or module.first
        if all(isinstance(path.attention, nn.Identity) for path in paths):
            # Without attention, the two units are parallel linear branches.
            kernel = add_kernels([module_pass.extract_kernel(path.unit) for path in paths])
            return VGGBlock(kernel.to_conv_module(), nn.Identity())
    return module
