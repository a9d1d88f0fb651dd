"""The training form of a vision transformer as a sum of paths.

Each block adds its attention and its FFN to the residual stream, so the stream is the embedding
plus all of those terms (Chang, Wang, Luo, Wang and Shou, 2023). Each term is a path. Blocks always
read the whole stream: pruning and scaling change only the sum that the head reads.
"""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional

from repmaf.ensembles import backbones
from repmaf.ensembles.deployment import DeployedEnsemble
from repmaf.ensembles.spec import EMBEDDING_PATH, EnsembleSpec
from repmaf.errors import InputError
from repmaf.fusion.fusing import SelfFusingModule

Paths = dict[str, Tensor]


class Ensemble(SelfFusingModule):
    """A path ensemble of `backbone`, which it owns and truncates in place."""

    def __init__(self, backbone: nn.Module, spec: EnsembleSpec) -> None:
        super().__init__()
        backbones.validate_backbone(backbone)
        if not spec.is_synchronous and not backbones.is_hierarchical(backbone):
            raise InputError("--deviation requires a model with patch merging, such as Swin.")
        blocks = backbones.get_blocks(backbone)
        self.spec = spec
        self.backbone = backbone
        self.block_by_path = spec.select_paths(len(blocks))
        backbones.truncate_blocks(backbone, spec.exit or len(blocks))
        # Indexed by block number. The embedding has the width of the first block.
        widths = [block.norm1.weight.numel() for block in (blocks[0], *blocks)]
        path_count = len(self.block_by_path)
        self.scales = nn.ParameterDict()
        if spec.scale:
            exponents = torch.linspace(1, 0, path_count)
            initial_scales = torch.tensor(spec.scale_from or 1.0) ** exponents
            for (name, block), scale in zip(
                self.block_by_path.items(), initial_scales, strict=True
            ):
                self.scales[name] = nn.Parameter(scale.repeat(widths[block]))
        students = list(self.block_by_path)[: -spec.gap]
        if spec.has_distillation and not students:
            raise InputError(
                f"Self-distillation with --gap {spec.gap} needs at least {spec.gap + 1} paths, but "
                f"the model has {path_count}. Add --kl 0 --mse 0."
            )
        self.projections = nn.ModuleDict(
            {name: nn.Linear(widths[-1], widths[-1]) for name in students if spec.mse}
        )
        self.train(backbone.training)

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Return the logits and, in training with distillation, the per-image distillation loss."""
        paths = self.compute_paths(images)
        logits = self.apply_head(sum_paths(paths))
        if self.training and self.spec.has_distillation:
            return logits, self._compute_distillation_loss(paths)
        return logits

    def build_deploy_form(self) -> nn.Module:
        return DeployedEnsemble(self).eval()

    def apply_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        return backbones.apply_head(self.backbone, features, pre_logits)

    def compute_paths(self, images: Tensor) -> Paths:
        """Return the unpruned paths, scaled and then propagated to the last stage."""
        *_, (stream, paths, stage_index) = self._run_blocks(images)
        return self._propagate_to_last_stage(stream, paths, stage_index)

    def iterate_exit_paths(self, images: Tensor) -> Iterator[Paths]:
        """Yield, for each block, the paths of the model that exits after that block."""
        for stream, paths, stage_index in self._run_blocks(images):
            yield self._propagate_to_last_stage(stream, paths, stage_index)

    def _run_blocks(self, images: Tensor) -> Iterator[tuple[Tensor, Paths, int]]:
        """Yield the residual stream, the paths so far and the stage index after each block."""
        stream = backbones.embed_patches(self.backbone, images)
        paths = self._prune_and_scale_paths({EMBEDDING_PATH: stream})
        block_number = 0
        for stage_index, stage in enumerate(backbones.get_stages(self.backbone)):
            stream, paths = self._apply_patch_merging(stage, stream, paths)
            for block in stage.blocks:
                block_number += 1
                attention_name, ffn_name = self.spec.get_path_names(block_number)
                attention = backbones.apply_attention(block, stream)
                if block_number <= self.spec.no_shortcuts:
                    stream = backbones.apply_ffn(block, attention)
                    paths = {ffn_name: stream}
                else:
                    stream = stream + attention
                    ffn = backbones.apply_ffn(block, stream)
                    stream = stream + ffn
                    if self.spec.is_split:
                        new_paths = {attention_name: attention, ffn_name: ffn}
                    else:
                        new_paths = {attention_name: attention + ffn}
                    paths = paths | self._prune_and_scale_paths(new_paths)
                yield stream, paths, stage_index

    def _prune_and_scale_paths(self, paths: Paths) -> Paths:
        return {
            name: path * self.scales[name] if self.spec.scale else path
            for name, path in paths.items()
            if name in self.block_by_path
        }

    def _propagate_to_last_stage(self, stream: Tensor, paths: Paths, stage_index: int) -> Paths:
        for stage in backbones.get_stages(self.backbone)[stage_index + 1 :]:
            stream, paths = self._apply_patch_merging(stage, stream, paths)
        return paths

    def _apply_patch_merging(
        self, stage: nn.Module, stream: Tensor, paths: Paths
    ) -> tuple[Tensor, Paths]:
        merging = backbones.get_patch_merging(stage)
        if merging is None:
            return stream, paths
        merged = backbones.apply_patch_merging(
            merging, stream, list(paths.values()), self.spec.is_synchronous
        )
        return merging(stream), dict(zip(paths, merged, strict=True))

    def _compute_distillation_loss(self, paths: Paths) -> Tensor:
        """Return each image's mean loss over the pairs of path i (student) and i + `gap`."""
        spec = self.spec
        features = list(paths.values())
        if spec.distil == "stream":
            features = list(accumulate(features))
        loss = features[0].new_zeros(len(features[0]))
        if spec.kl:
            log_probabilities = [self.apply_head(x).float().log_softmax(1) for x in features]
            teachers = log_probabilities[spec.gap :]
            for student, teacher in zip(log_probabilities, teachers, strict=False):
                divergence = functional.kl_div(
                    student, teacher.detach(), reduction="none", log_target=True
                )
                loss = loss + spec.kl * divergence.sum(1)
        if spec.mse:
            # Normalized, since the magnitudes of a pretrained model's paths differ by 100x.
            normalized = [functional.layer_norm(x, x.shape[-1:]) for x in features]
            teachers = normalized[spec.gap :]
            for name, student, teacher in zip(paths, normalized, teachers, strict=False):
                difference = self.projections[name](student) - teacher.detach()
                loss = loss + spec.mse * difference.square().flatten(1).mean(1)
        return loss / max(1, len(features) - spec.gap)


def sum_paths(paths: Paths) -> Tensor:
    first, *others = paths.values()
    return sum(others, first)
