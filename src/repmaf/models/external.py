"""The adapter of an external model: from timm, from a factory, or passed in Python."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree
from typing_extensions import Self

from repmaf.data.preprocessing import Preprocessing
from repmaf.errors import OUTPUT_SHAPE_RULE, InputError
from repmaf.fusion.fusing import fuse_with_example
from repmaf.fusion.guards import validate_output_shapes
from repmaf.fusion.report import FusionReport
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.tensors import INPUT_NAME, OUTPUT_NAME, TensorSpec
from repmaf.models import timm_models
from repmaf.models.adapter import ModelAdapter
from repmaf.models.example_inputs import InputSignature, build_tensor_spec
from repmaf.models.external_spec import ExternalModelSpec
from repmaf.models.factory import build_module
from repmaf.models.fusing import fuse
from repmaf.models.nms import apply_nms
from repmaf.types import InputKind, Task
from repmaf.utils.module_copy import copy_module
from repmaf.utils.text import format_truncated_list
from repmaf.utils.user_code import translate_user_errors


class ExternalModel(ModelAdapter):
    """The adapter of an arbitrary module. It has no blocks, so only its outputs are traced."""

    def __init__(
        self,
        module: nn.Module,
        spec: ExternalModelSpec,
        signature: InputSignature | None = None,
        task: Task = "classify",
        postprocessing: Postprocessing = ModelAdapter.postprocessing,
    ) -> None:
        super().__init__()
        self.module = module
        self.spec = spec
        self.signature = signature or InputSignature()
        self.task = task
        self.postprocessing = postprocessing
        self.block_names = []
        self.train(module.training)

    def forward(self, *inputs: Tensor) -> Tensor | list[Tensor]:
        return self.trace_outputs(*inputs)[0]

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def supports_channels_last(self) -> bool:
        """False for a user's module, whose views may need contiguous tensors."""
        return self.spec.is_timm

    def get_input_spec(self, preprocessing: Preprocessing, kind: InputKind = "tensor") -> InputSpec:
        fields = {
            "kind": kind,
            "preprocessing": preprocessing,
            "tensors": self.signature.tensors,
            "image_bounds": self.signature.image_bounds,
        }
        return InputSpec.parse(fields, "input")

    def get_output_specs(self, preprocessing: Preprocessing) -> tuple[TensorSpec, ...]:
        return self.infer_output_specs(self.get_input_spec(preprocessing))

    def infer_output_shapes(self, preprocessing: Preprocessing) -> dict[str, tuple[int, ...]]:
        outputs = copy_module(self)._run_example(self._build_example(preprocessing))
        return {name: tuple(values.shape[1:]) for name, values in outputs.items()}

    def infer_output_specs(self, input_spec: InputSpec) -> tuple[TensorSpec, ...]:
        model = copy_module(self)  # A forward pass may fill a cache.
        example = list(map(torch.from_numpy, input_spec.build_example_inputs(2).values()))
        specs = model._run_for_output_specs(example)
        single_specs = model._run_for_output_specs([x[:1] for x in example])
        if single_specs != specs:
            raise InputError(
                f"The model returns {format_truncated_list(specs)} for a batch of 2, but "
                f"{format_truncated_list(single_specs)} for a batch of 1. {OUTPUT_SHAPE_RULE}"
            )
        return specs

    def compute_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        # The inputs are cloned, since a module may modify them in place, or return views of them.
        layout = torch.preserve_format if self.supports_channels_last else torch.contiguous_format
        outputs = _flatten_outputs(self.module(*(x.clone(memory_format=layout) for x in inputs)))
        if names := self.postprocessing.names:
            outputs = {new_name: outputs[name] for name, new_name in names.items()}
        if self.postprocessing.nms and self.postprocessing.box_layout:
            raw_output = next(iter(outputs.values()))
            return apply_nms(raw_output, self.postprocessing.box_layout, self.postprocessing.nms)
        if self.task == "classify" and len(outputs) == 1:
            (logits,) = outputs.values()
            if logits.ndim == 2 and logits.is_floating_point():
                return {OUTPUT_NAME: logits}
        return outputs

    def trace_outputs(self, *inputs: Tensor) -> list[Tensor]:
        return list(self.compute_outputs(*inputs).values())

    def fuse(
        self, preprocessing: Preprocessing, device: str = "cpu", is_size_dynamic: bool = False
    ) -> tuple[ModelAdapter, FusionReport]:
        # A captured graph records the device of each tensor that the module creates.
        module, example = self.module.to(device), self._build_example(preprocessing)
        if is_size_dynamic:
            fused, report = fuse_with_example(module, example, is_size_dynamic)
        else:
            fused, report = fuse(module, example)
        if isinstance(fused, fx.GraphModule):
            validate_output_shapes(fused)
        return self._wrap_module(fused), report

    def build_stock_form(self) -> ModelAdapter:
        if self.spec.is_timm:
            return self._wrap_module(timm_models.reparameterize_module(self.module))
        return self._wrap_module(copy_module(self.module))

    def rebuild_model(
        self, class_count: int, *, current_class_count: int, seed: int
    ) -> ModelAdapter:
        if self.signature.tensors or self.task != "classify":
            raise InputError(
                f"train needs a model that takes one RGB image and returns a row of logits, but "
                f"{self.name} has other inputs or the task {self.task}."
            )
        if self.spec.is_timm:
            spec = self.spec.copy_with(arguments=self.spec.arguments | {"num_classes": class_count})
            return type(self)(self._build_timm_module(spec, seed), spec)
        if current_class_count != class_count:
            raise InputError(
                f"{self.name} returns {current_class_count} logits, but the data has {class_count} "
                "classes. Pass the class count to the factory with --model-arg."
            )
        return self

    def replace_task(self, task: Task, postprocessing: Postprocessing) -> Self:
        return type(self)(self.module, self.spec, self.signature, task, postprocessing)

    def get_head_keys(self) -> list[str]:
        if not self.spec.is_timm:
            return []
        prefix = self._get_timm_prefix()
        keys = (prefix + key for key in timm_models.get_classifier_keys(self.spec))
        state_dict = self.state_dict()
        return [key for key in keys if key in state_dict]

    def get_root_module(self) -> nn.Module:
        return self.module

    def get_stored_spec(self) -> dict[str, Any]:
        return dict(self.spec)

    def get_default_labels(self, class_count: int) -> tuple[str, ...]:
        if self.spec.is_timm:
            return timm_models.get_labels(self.spec, class_count)
        return super().get_default_labels(class_count)

    def _build_timm_module(self, spec: ExternalModelSpec, seed: int) -> nn.Module:
        return build_module(spec.name, spec, seed=seed)

    def _get_timm_prefix(self) -> str:
        """Return the prefix of the timm model's keys in this adapter's state dict."""
        return "module."

    def _wrap_module(self, module: nn.Module) -> "ExternalModel":
        """Return an adapter of `module`, which has the inputs and outputs of this model."""
        return ExternalModel(module, self.spec, self.signature, self.task, self.postprocessing)

    def _build_example(self, preprocessing: Preprocessing) -> list[Tensor]:
        inputs = self.get_input_spec(preprocessing).build_example_inputs(2)
        return list(map(torch.from_numpy, inputs.values()))

    def _run_example(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        shapes = " and ".join(str(list(x.shape)) for x in inputs)
        with (
            translate_user_errors(f"run the model on {shapes}", self.module.forward),
            torch.no_grad(),
        ):
            outputs = self.compute_outputs(*inputs)
        if not outputs:
            raise InputError("The model returns no tensor. Its forward() must return at least one.")
        return outputs

    def _run_for_output_specs(self, inputs: Sequence[Tensor]) -> tuple[TensorSpec, ...]:
        outputs = self._run_example(inputs)
        batch_size = len(inputs[0])
        for name, values in outputs.items():
            if values.shape[:1] != (batch_size,):
                raise InputError(
                    f"The model's output {name} is {list(values.shape)} for a batch of "
                    f"{batch_size}. {OUTPUT_SHAPE_RULE} To drop an output, use --outputs."
                )
        return tuple(build_tensor_spec(name, values) for name, values in outputs.items())


def _flatten_outputs(result: object) -> dict[str, Tensor]:
    """Return the tensors nested in `result`, with unique names derived from their key paths."""
    outputs: dict[str, Tensor] = {}
    for path, value in pytree.tree_leaves_with_path(result):
        if not isinstance(value, Tensor):
            continue
        # Every export format accepts names of these characters.
        name = "_".join(re.findall("[A-Za-z0-9]+", pytree.keystr(path)))
        if not name[:1].isalpha():
            name = f"output{name}"
        if name in outputs or name.startswith(INPUT_NAME) or name == OUTPUT_NAME:
            name = f"output{len(outputs)}_{name}"
        outputs[name] = value
    return outputs
