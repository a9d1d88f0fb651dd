"""The built-in networks."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from repmaf.data.preprocessing import Preprocessing
from repmaf.errors import InputError
from repmaf.fusion.fusing import count_parameters
from repmaf.fusion.layers import FeatureMaps, MaxPool2x2, MultiHeadUnit, build_conv_norm
from repmaf.fusion.report import FusionReport
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.tensors import OUTPUT_NAME, TensorSpec
from repmaf.models.adapter import ModelAdapter
from repmaf.models.blocks import build_block
from repmaf.models.fusing import fuse, fuse_branches_only
from repmaf.models.seeding import use_seed
from repmaf.models.spec import MAX_PARAMETERS, ModelSpec, get_architecture_name, get_named_spec
from repmaf.models.units import HEAD_COUNT
from repmaf.types import InputKind, Size, Task

# Measured. Feature maps never shrink after the stem, so they use more memory than the weights.
_REFERENCE_BYTES_PER_ACTIVATION = 40


class Network(ModelAdapter):
    """The paper's backbone: a stem, stages of blocks, and a linear classifier head."""

    task: Task = "classify"
    supports_pixel_major_training = True
    may_have_unused_parameters = False
    may_have_dense_layers = False

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.stem = _build_stem(spec)
        self.block_names = ["stem"]
        self.part_names = ["stem"]  # The blocks, the pools between stages, and the head.
        in_channels = spec.stem_width
        for number, (width, depth) in enumerate(zip(spec.widths, spec.depths, strict=True), 1):
            if number in spec.halved:
                self.add_module(f"pool{number}", MaxPool2x2())
                self.part_names.append(f"pool{number}")
            stage = nn.Sequential()
            pruned = spec.pruned[number - 1] if spec.pruned else None
            for index in range(depth):
                is_last = len(self.block_names) == sum(spec.depths)
                stage.append(build_block(spec, in_channels, width, pruned, is_last))
                self.block_names.append(f"stage{number}.{index}")
                self.part_names.append(self.block_names[-1])
                in_channels = width
            self.add_module(f"stage{number}", stage)
        self.part_names.append("head")
        self.head = _build_sequential(
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            dropout=nn.Dropout(0.5),
            linear=nn.Linear(in_channels, spec.classes),
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.spec.architecture.head_dropout:
            self._drop_random_head(x.device)
        for part in self.children():
            x = part(x)
        return x

    @property
    def name(self) -> str:
        return get_architecture_name(self.spec.architecture)

    @property
    def stage_widths(self) -> tuple[int, ...]:
        return self.spec.widths

    @property
    def stage_depths(self) -> tuple[int, ...]:
        return self.spec.depths

    @property
    def has_fused_weights(self) -> bool:
        return self.spec.fused

    def get_input_spec(self, preprocessing: Preprocessing, kind: InputKind = "tensor") -> InputSpec:
        return InputSpec(kind=kind, preprocessing=preprocessing)

    def get_output_specs(self, preprocessing: Preprocessing) -> tuple[TensorSpec, ...]:
        return (TensorSpec(name=OUTPUT_NAME, shape=(self.spec.classes,)),)

    def compute_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        return {OUTPUT_NAME: self(*inputs)}

    def fuse(
        self,
        preprocessing: Preprocessing | None = None,
        device: str = "cpu",
        is_size_dynamic: bool = False,
    ) -> tuple["Network", FusionReport]:
        """Fuse module by module, which needs none of the arguments."""
        return fuse(self)

    def build_stock_form(self) -> "Network":
        return fuse_branches_only(self)

    def rebuild_model(self, class_count: int, *, current_class_count: int, seed: int) -> "Network":
        return build_seeded_network(self.spec.copy_with(classes=class_count), seed)

    def replace_task(self, task: Task, postprocessing: Postprocessing) -> "Network":
        raise InputError(
            "--task and --outputs are only for external models: repmaf's networks are classifiers."
        )

    def get_head_keys(self) -> list[str]:
        return ["head.linear.weight", "head.linear.bias"]

    def get_stored_spec(self) -> dict[str, Any]:
        return dict(self.spec)

    def estimate_reference_memory(self, input_size: Size) -> int:
        height, width = input_size
        return _REFERENCE_BYTES_PER_ACTIVATION * height * width * max(self.spec.widths)

    def describe_structure(self) -> list[str]:
        widths = ",".join(map(str, self.spec.widths))
        depths = ",".join(map(str, self.spec.depths))
        phrases = [f"widths {widths}, depths {depths}"]
        if self.spec.stem_stride > 1:
            phrases.append(f"stride {self.spec.stem_stride} in the stem")
        return phrases + [f"a pool before stage {number}" for number in self.spec.halved]

    def set_dropout(self, probability: float) -> None:
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = probability

    def require_prunable_network(self) -> "Network":
        if self.spec.architecture.block == "repmss":
            raise InputError("compress can't prune RepMSS, whose blocks output two feature maps.")
        return self

    def trace_outputs(self, *inputs: Tensor) -> list[Tensor]:
        """Return each block's output (for RepMSS, its fine feature map), followed by the logits."""
        x: FeatureMaps = inputs[0]
        outputs = []
        for name in self.part_names:
            part = self.get_submodule(name)
            x = part(x)
            if not isinstance(part, MaxPool2x2):
                outputs.append(x[0] if isinstance(x, tuple) else x)
        return outputs

    def get_extra_state(self) -> Tensor:
        """Encode the spec as a tensor, so that every state dict includes the architecture."""
        return torch.tensor(list(self.spec.model_dump_json().encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        """Ignore `state`, since the spec is fixed at construction."""

    def _drop_random_head(self, device: torch.device) -> None:
        """Disable the same head in every block, and scale the others up to compensate."""
        is_active = torch.randperm(HEAD_COUNT, device=device) > 0
        for module in self.modules():
            if isinstance(module, MultiHeadUnit):
                module.scales = is_active * HEAD_COUNT / (HEAD_COUNT - 1)


def _build_stem(spec: ModelSpec) -> nn.Sequential:
    unit: nn.Module
    if spec.pruned:
        unit = nn.Conv2d(3, spec.stem_width, 5, spec.stem_stride, 2)
    else:
        unit = build_conv_norm(3, spec.stem_width, 5, spec.stem_stride)
    pool_size = spec.architecture.stem_pool
    return _build_sequential(unit=unit, relu=nn.ReLU(), pool=nn.MaxPool2d(pool_size, pool_size))


def _build_sequential(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def build_meta_network(spec: ModelSpec) -> Network:
    """Build a network without storage, or raise InputError if it exceeds `MAX_PARAMETERS`."""
    with torch.device("meta"):
        network = Network(spec)
    if (count := count_parameters(network)) > MAX_PARAMETERS:
        raise InputError(f"The model has {count:,} parameters. The limit is {MAX_PARAMETERS:,}.")
    return network


def build_seeded_network(spec: ModelSpec, seed: int) -> Network:
    """Build a network whose initial weights depend only on `spec` and `seed`."""
    build_meta_network(spec)  # Checks the parameter limit before any allocation.
    with use_seed(seed):
        return Network(spec)


def build_model(
    name: str,
    *,
    classes: int = 10,
    widths: Sequence[int] | None = None,
    depths: Sequence[int] | None = None,
    seed: int = 0,
) -> Network:
    """Build an untrained network in its multi-branch training form.

    Args:
        name: The architecture, such as "repmaf-v2" or "repvgg".
        classes: The number of classes.
        widths: The channel count of each stage. The default is the paper's.
        depths: The block count of each stage. The default is the paper's.
        seed: The seed of the initial weights. The caller's random state is not changed.

    Returns:
        The network, which is an `nn.Module` in training mode.

    Raises:
        InputError: If `name` is unknown, or the widths and depths are invalid or too large.
    """
    return build_seeded_network(get_named_spec(name, classes, widths, depths), seed)
