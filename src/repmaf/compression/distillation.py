"""Knowledge distillation of a pruned student from the teacher's cached logits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from repmaf.data.preprocessing import Pixels, Preprocessing
from repmaf.errors import DivergedError
from repmaf.models.network import Network
from repmaf.training.data_loader import TrainDataLoader, iterate_outputs, normalize_pixels
from repmaf.training.distributed import DistributedContext
from repmaf.training.examples import Examples
from repmaf.training.hardware import move_to_device, select_training_dtype
from repmaf.training.muon import Muon
from repmaf.training.recipe import BUILT_IN_RECIPES
from repmaf.training.step import LR_MULTIPLIER_KEY, Loss, TrainStep

_TEMPERATURE = 3.0
_MUON_LEARNING_RATE = 0.007
_ADAM_LEARNING_RATE = 0.001
_WARM_UP_STEPS = 20
_BATCH_SIZES = {"cpu": 64, "cuda": 256}


@dataclass(frozen=True)
class DistillationDataset:
    """Images and the teacher's logits, which are also the targets for their augmented versions."""

    pixels: Pixels
    logits: NDArray[Any]
    preprocessing: Preprocessing
    flip: bool
    device: torch.device

    def prepare_inputs(self, pixels: Pixels) -> Tensor:
        """Return `pixels` as a normalized NCHW tensor on `device`."""
        return normalize_pixels(torch.from_numpy(pixels).to(self.device), self.preprocessing)

    def compute_outputs(self, model: nn.Module, pixels: Pixels) -> NDArray[Any]:
        """Run `model` on `pixels` in batches, and return the concatenated outputs."""
        examples = self._build_examples(torch.from_numpy(pixels))
        outputs = iterate_outputs(model, examples, self.preprocessing, self.device)
        return torch.cat(list(outputs)).cpu().numpy()

    def iterate_batches(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield augmented inputs and the teacher's logits for them, indefinitely."""
        recipe = BUILT_IN_RECIPES["paper"].copy_with(
            batch=_BATCH_SIZES[self.device.type],
            shift=round(min(self.preprocessing.size) / 16),
            flip=self.flip,
            seed=seed,
        )
        logits = torch.from_numpy(self.logits).to(self.device)
        context = DistributedContext(self.device)
        examples = self._build_examples(context.cache_on_device(torch.from_numpy(self.pixels)))
        for pixels, indices in TrainDataLoader(examples, recipe, context):
            yield normalize_pixels(pixels, self.preprocessing), logits[indices]

    def _build_examples(self, pixels: Tensor) -> Examples:
        """Return `pixels` as examples whose targets are their own indices."""
        indices = np.arange(len(pixels))
        return Examples(pixels, self.preprocessing, indices, indices)


class Distiller:
    """The batch stream, learning rate schedule and divergence check of a student's training."""

    def __init__(self, student: Network, dataset: DistillationDataset, seed: int) -> None:
        # Eval mode only disables dropout, because a pruned network has no BatchNorm.
        student = move_to_device(student, dataset.device).eval()
        has_bf16 = select_training_dtype(dataset.device) == torch.bfloat16
        self._train_step = TrainStep(
            student,
            _compute_distillation_loss,
            _build_optimizers(student),
            DistributedContext(dataset.device),
            torch.bfloat16 if has_bf16 else torch.float32,
            allow_pixel_major=False,
        )
        self._batches = dataset.iterate_batches(seed)

    def run_step(self, schedule_fraction: float) -> int:
        """Run one training step at `schedule_fraction` of the schedule. Return the batch size.

        Raises:
            DivergedError: If the loss or the updated weights are not finite.
        """
        inputs, teacher_logits = next(self._batches)
        step_number = self._train_step.step_count + 1
        rate_factor = min(1 - schedule_fraction, step_number / _WARM_UP_STEPS)
        step_loss = self._train_step.train_on_batch(inputs, teacher_logits, rate_factor)
        with torch.no_grad():
            total_norm = nn.utils.get_total_norm(self._train_step.model.parameters())
        loss, weight_norm = torch.stack([step_loss, total_norm]).tolist()
        if not math.isfinite(loss + weight_norm):
            raise DivergedError(
                f"Distillation diverged at step {step_number}: the loss is {loss:g} and the norm "
                f"of the student's weights is {weight_norm:g}."
            )
        return len(inputs)


def compute_kl_divergence(
    teacher_logits: Tensor, student_logits: Tensor, temperature: float = 1
) -> Tensor:
    """Return the batch mean of KL(teacher || student), with the softmax at `temperature`."""
    student = (student_logits / temperature).log_softmax(1)
    teacher = (teacher_logits / temperature).log_softmax(1)
    return functional.kl_div(student, teacher, reduction="batchmean", log_target=True)


def _compute_distillation_loss(student_logits: Tensor, teacher_logits: Tensor) -> Loss:
    divergence = compute_kl_divergence(teacher_logits, student_logits.float(), _TEMPERATURE)
    loss = divergence * _TEMPERATURE**2
    return Loss(objective=loss, reported=loss)


def _build_optimizers(student: Network) -> list[torch.optim.Optimizer]:
    """Return Muon for the 3x3 kernels of `student`, and Adam for its other parameters.

    Each optimizer's peak learning rate is stored under `LR_MULTIPLIER_KEY`.
    """
    kernels = [weight for weight in student.parameters() if weight.shape[2:] == (3, 3)]
    others = [weight for weight in student.parameters() if weight.shape[2:] != (3, 3)]
    muon = Muon(kernels)
    muon.param_groups[0][LR_MULTIPLIER_KEY] = _MUON_LEARNING_RATE
    adam = torch.optim.Adam(others, betas=(0.9, 0.99), fused=True)
    adam.param_groups[0][LR_MULTIPLIER_KEY] = _ADAM_LEARNING_RATE
    return [muon, adam]
