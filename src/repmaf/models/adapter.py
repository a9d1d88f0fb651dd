"""The interface that every model implements, so that no caller tests a model's type."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from repmaf.data.labels import make_index_labels
from repmaf.data.preprocessing import Preprocessing
from repmaf.errors import InputError
from repmaf.fusion.report import FusionReport
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.tensors import TensorSpec
from repmaf.types import InputKind, Size, Task
from repmaf.utils.module_copy import copy_module

if TYPE_CHECKING:
    from repmaf.models.network import Network

SPEC_KEY = "_extra_state"  # The state-dict key under which a built-in network stores its spec.


class ModelAdapter(nn.Module, ABC):
    """A model, with the operations that export, verification and training need from it.

    Calling it returns its first output. In training mode it may instead return a list of the
    logits and its per-sample auxiliary losses.

    Attributes:
        task: The name of the task. It is set explicitly, and never inferred from an output shape.
        postprocessing: The steps that `compute_outputs` applies to the module's own outputs.
        block_names: The blocks whose outputs `trace_outputs` returns, for per-block parity checks.
        supports_pixel_major_training: Whether CPU training may replace its convolutions by
            pixel-major kernels, which change the strides of its activations.
        may_have_unused_parameters: Whether a forward pass may skip trainable parameters.
        may_have_dense_layers: Whether it may have large linear layers before the classifier head,
            as a transformer does.
    """

    task: Task
    postprocessing = Postprocessing()
    block_names: list[str]
    supports_pixel_major_training = False
    may_have_unused_parameters = True
    may_have_dense_layers = True

    @property
    @abstractmethod
    def name(self) -> str:
        """The architecture's name, as reports and manifests record it."""

    @property
    def supports_channels_last(self) -> bool:
        """Whether it is known to run in the channels-last memory format."""
        return True

    @property
    def stage_widths(self) -> tuple[int, ...]:
        """The channel count of each stage. Empty if the stages are unknown."""
        return ()

    @property
    def stage_depths(self) -> tuple[int, ...]:
        """The block count of each stage. Empty if the stages are unknown."""
        return ()

    @property
    def has_fused_weights(self) -> bool:
        """Whether its checkpoint stored each multi-branch unit as one convolution."""
        return False

    @abstractmethod
    def get_input_spec(self, preprocessing: Preprocessing, kind: InputKind = "tensor") -> InputSpec:
        """Return the spec of the inputs.

        Args:
            preprocessing: The image size and normalization.
            kind: Whether the exported model takes normalized tensors or uint8 images.

        Returns:
            The spec, from which probes and session inputs are generated.
        """

    @abstractmethod
    def get_output_specs(self, preprocessing: Preprocessing) -> tuple[TensorSpec, ...]:
        """Return the spec of each output, in order. This may run a copy of the model.

        Args:
            preprocessing: The image size and normalization.

        Returns:
            The specs. A classifier has one, named "logits".

        Raises:
            InputError: If the model fails on that input, or an output has no batch axis.
        """

    def infer_output_shapes(self, preprocessing: Preprocessing) -> dict[str, tuple[int, ...]]:
        """Return each output's sample shape by name, without requiring that it can be exported."""
        return {output.name: output.shape for output in self.get_output_specs(preprocessing)}

    def infer_output_specs(self, input_spec: InputSpec) -> tuple[TensorSpec, ...]:
        """Return `get_output_specs` for the tensor inputs of `input_spec`, which may be resized."""
        return self.get_output_specs(input_spec.preprocessing)

    @abstractmethod
    def compute_outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        """Run a forward pass. It can be compiled, and captured in a CUDA graph.

        Args:
            *inputs: One batch for each input, in the order of the input spec.

        Returns:
            The outputs, with the names and in the order of `get_output_specs`.
        """

    @abstractmethod
    def trace_outputs(self, *inputs: Tensor) -> list[Tensor]:
        """Run a forward pass that also returns the blocks' outputs.

        Args:
            *inputs: One batch for each input, in the order of the input spec.

        Returns:
            The output of each of `block_names`, followed by the model's outputs.
        """

    @abstractmethod
    def fuse(
        self, preprocessing: Preprocessing, device: str = "cpu", is_size_dynamic: bool = False
    ) -> tuple[ModelAdapter, FusionReport]:
        """Build the deploy form, whose outputs equal this model's in eval mode.

        Args:
            preprocessing: The image size and normalization, for a model whose graph is captured.
            device: The device on which the deploy form will run. A captured graph is valid only on
                it, and capturing moves this model to it. The caller must still move the result.
            is_size_dynamic: Whether a captured graph must take other heights and widths too.

        Returns:
            A new model in eval mode, and the fusion report.

        Raises:
            InputError: If the model's graph can't be captured.
        """

    @abstractmethod
    def build_stock_form(self) -> ModelAdapter:
        """Build the model that a user would export without repmaf, as a benchmark baseline.

        Returns:
            The model with only its standard re-parameterization applied.
        """

    def build_reference_form(
        self, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
    ) -> ModelAdapter:
        """Build the copy that parity is measured against. Nothing is fused.

        Args:
            device: The device of the copy.
            dtype: The floating-point type of the copy.

        Returns:
            A deep copy in eval mode.
        """
        return copy_module(self).to(device, dtype).eval()

    @abstractmethod
    def rebuild_model(
        self, class_count: int, *, current_class_count: int, seed: int
    ) -> ModelAdapter:
        """Build the same architecture with another class count, for fine-tuning.

        Args:
            class_count: The number of logits of the result.
            current_class_count: The number of logits of this model.
            seed: The seed of the result's initial weights.

        Returns:
            A model into which the caller loads the weights. A model that repmaf can't rebuild
            returns itself.

        Raises:
            InputError: If it is not a classifier of RGB images, or its class count is fixed and
                differs from `class_count`.
        """

    @abstractmethod
    def replace_task(self, task: Task, postprocessing: Postprocessing) -> ModelAdapter:
        """Return an adapter of the same weights for another task.

        Args:
            task: The name of the task.
            postprocessing: The outputs to keep, and any NMS to apply to them.

        Returns:
            The adapter. This one is unchanged.

        Raises:
            InputError: If the model doesn't support `task`.
        """

    @abstractmethod
    def get_head_keys(self) -> list[str]:
        """Return the state-dict keys of the weights with one row per class, if they are known."""

    def get_readout_keys(self) -> list[str]:
        """Return the names of the parameters that train at the classifier head's learning rate."""
        return self.get_head_keys()

    def get_root_module(self) -> nn.Module:
        """Return the module that stored weights and reported layer names are relative to."""
        return self

    def get_stored_weights(self) -> dict[str, Tensor]:
        """Return the weights as a checkpoint stores them, on the CPU."""
        state_dict = self.get_root_module().state_dict()
        return {key: value.cpu() for key, value in state_dict.items() if not key.endswith(SPEC_KEY)}

    @abstractmethod
    def get_stored_spec(self) -> dict[str, Any]:
        """Return the fields from which a checkpoint rebuilds this architecture."""

    def get_default_labels(self, class_count: int) -> tuple[str, ...]:
        """Return the labels to use for `class_count` classes when no file specifies them."""
        return make_index_labels(class_count)

    def estimate_reference_memory(self, input_size: Size) -> int:
        """Return the bytes that the parity reference needs at `input_size`, or 0 if unknown."""
        return 0

    def describe_structure(self) -> list[str]:
        """Return descriptions of the stages and strides, for the summary that `train` prints."""
        return []

    def set_dropout(self, probability: float) -> None:
        """Apply a recipe's dropout `probability`. By default, a model keeps its own dropout."""

    def require_prunable_network(self) -> Network:
        """Return this model as a network that `compress` can prune.

        Returns:
            This model.

        Raises:
            InputError: If pruning doesn't support its architecture.
        """
        raise InputError(f"compress prunes only repmaf's own networks, not {self.name}.")
