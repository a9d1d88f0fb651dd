"""The training loop: steps, validation and checkpoints."""

import importlib.util
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repmaf.checkpoints.format import Checkpoint
from repmaf.checkpoints.loading import load_checkpoint
from repmaf.data.holdout import Int64Array
from repmaf.errors import DivergedError, InputError
from repmaf.evaluation.metrics import TOP1
from repmaf.models.adapter import ModelAdapter
from repmaf.progress import Progress
from repmaf.training import charts
from repmaf.training.classification import build_classification_step
from repmaf.training.data_loader import TrainDataLoader, iterate_outputs, normalize_pixels
from repmaf.training.datasets import Dataset
from repmaf.training.distributed import DistributedContext
from repmaf.training.examples import Examples
from repmaf.training.hardware import create_forward_context, move_to_device
from repmaf.training.run_directory import BEST_CHECKPOINT, LAST_CHECKPOINT
from repmaf.training.schedule import DurationEstimator, Schedule
from repmaf.training.state import Epoch, RunState, Scores

SAVE_INTERVAL_SECONDS = 60.0
_MIN_STEPS_BETWEEN_VALIDATIONS = 16
_MIN_STEPS_TO_COMPILE = 10_000
_MIN_MINUTES_TO_COMPILE = 30


class Trainer:
    """One run of a recipe on a dataset. Every process of `context` calls the same methods."""

    def __init__(
        self,
        model: ModelAdapter,
        dataset: Dataset,
        state: RunState,
        run_directory: Path,
        context: DistributedContext,
    ) -> None:
        self.state = state
        self.dataset = dataset
        self.context = context
        self._run_directory = run_directory
        self.data_loader = TrainDataLoader(dataset.train, state.recipe, context)
        self.schedule = Schedule(self.data_loader, state.progressive_resizing)
        self.train_step = build_classification_step(
            model, state.recipe, context, self._should_compile()
        )

    def restore_state(self, saved: Mapping[str, Any]) -> None:
        """Restore the step and the data loader from the `trainer` field of a checkpoint."""
        if self.state.has_optimizer_state:
            self.train_step.load_state_dict(saved["learner"])
        self.state = self.state.copy_with(has_optimizer_state=True)
        self.data_loader.load_state_dict(saved["batches"])

    def run_schedule(self, progress: Progress) -> None:
        """Train to the end of the schedule, validating and saving periodically.

        Raises:
            DivergedError: If a loss or a weight is not finite.
        """
        if not self.state.step:
            self._save_checkpoints()
        start_time = time.monotonic() - self.state.seconds
        last_save_seconds = self.state.seconds
        steps_per_epoch = self.data_loader.steps_per_epoch
        epochs_per_validation = math.ceil(_MIN_STEPS_BETWEEN_VALIDATIONS / steps_per_epoch)
        validation_interval = steps_per_epoch * epochs_per_validation
        batches = iter(self.data_loader)
        estimator = DurationEstimator(self.schedule)
        while self.state.done < 1:
            self._run_step(*next(batches), start_time)
            state = self.state
            epoch = math.ceil(state.step / steps_per_epoch)
            progress.update(f"Epoch {epoch}, loss {state.loss_sum / state.images:.3f}", state.done)
            estimate = estimator.record_step(state.done, state.seconds)
            if estimate and not state.recipe.minutes:
                progress.log(estimate)
            ends_epoch = state.done == 1 or state.step % validation_interval == 0
            if ends_epoch:
                progress.log(_format_epoch(self._finish_epoch(start_time)))
            if ends_epoch or state.seconds - last_save_seconds > SAVE_INTERVAL_SECONDS:
                self._save_checkpoints()
                last_save_seconds = state.seconds

    def finish_run(self, factory: str | None = None) -> None:
        """Evaluate the best checkpoint, and write the charts.

        `factory` builds the model if it is external.
        """
        if examples := self.dataset.test or self.dataset.val:
            self._evaluate_best_checkpoint(examples, factory)
        self.context.run_on_main_process(
            lambda: charts.plot_curves(self._run_directory, self.state.history)
        )
        self._save_checkpoints()

    def _evaluate_best_checkpoint(self, examples: Examples, factory: str | None) -> None:
        model = self.context.run_on_main_process(
            lambda: load_checkpoint(self._run_directory / BEST_CHECKPOINT, model=factory).model
        )
        predictions = self._predict_classes(move_to_device(model, self.context.device), examples)
        split_name = "test" if self.dataset.test else "validation"
        self.context.run_on_main_process(
            lambda: charts.write_confusion_matrix(
                self._run_directory, split_name, self.dataset.labels, examples.targets, predictions
            )
        )
        if self.dataset.test:
            top1 = TOP1.compute_score(predictions, examples.targets)
            self.state = self.state.copy_with(test=Scores(top1=top1, images=len(predictions)))

    def _run_step(self, pixels: Tensor, targets: Tensor, start_time: float) -> None:
        state, context = self.state, self.context
        inputs = normalize_pixels(pixels, self.dataset.preprocessing)
        inputs = self.schedule.resize_inputs(inputs, state.done)
        learning_rate = state.recipe.compute_learning_rate(state.done)
        # The dropout seed is the same in every process, so that all processes drop the same branch.
        seed = np.random.default_rng([state.recipe.seed, 3, state.step]).integers(2**32)
        cuda_devices = [context.device] if context.device.type == "cuda" else []
        with torch.random.fork_rng(devices=cuda_devices):
            torch.manual_seed(seed)
            shard_losses = self.train_step.train_on_batch(inputs, targets, learning_rate)
        # One all-reduce sends the losses and the main process's elapsed time, so that every process
        # stops and saves at the same step.
        message = shard_losses.new_zeros(self.data_loader.batch_size + 1)
        message[:-1][context.shard] = shard_losses
        if context.is_main_process:
            message[-1] = time.monotonic() - start_time
        reduced = context.all_reduce_sum(message).cpu().numpy()
        losses = reduced[:-1]
        seconds = float(reduced[-1])
        self.data_loader.record_losses(losses)
        if not np.isfinite(losses).all():
            raise self._build_divergence_error()
        changes = {
            "step": state.step + 1,
            "done": max(state.done, self.schedule.compute_fraction(state.step + 1, seconds)),
            "seconds": seconds,
            "loss_sum": state.loss_sum + float(losses.sum()),
            "images": state.images + self.data_loader.batch_size,
        }
        self.state = state.model_copy(update=changes)  # Unlike `copy_with`, it skips validation.

    def _finish_epoch(self, start_time: float) -> Epoch:
        """Run validation, append the epoch to the history, and return it."""
        state, val = self.state, self.dataset.val
        val_top1 = None
        if val:
            predictions = self._predict_classes(self.train_step.prepare_eval_model(), val)
            val_top1 = TOP1.compute_score(predictions, val.targets)
        epoch = Epoch(
            epoch=round(state.step / self.data_loader.steps_per_epoch, 2),
            images=state.images,
            loss=state.loss_sum / state.images,
            learning_rate=state.recipe.compute_learning_rate(state.done),
            val_top1=val_top1,
            val_images=len(val) if val else 0,
            seconds=round(time.monotonic() - start_time, 2),
        )
        self.state = state.copy_with(history=(*state.history, epoch), loss_sum=0, images=0)
        return epoch

    def _predict_classes(self, model: ModelAdapter, examples: Examples) -> Int64Array:
        """Run `model` on this process's shard of `examples`, and gather every prediction."""
        context = self.context
        shard = examples.select_subset(context.shard)
        shard_predictions: list[int] = []
        with create_forward_context(model, context.device, torch.float32):
            for logits in iterate_outputs(model, shard, self.dataset.preprocessing, context.device):
                shard_predictions += TOP1.predict_classes(logits.float().cpu().numpy()).tolist()
        predictions = torch.zeros(len(examples), dtype=torch.int64, device=context.device)
        predictions[context.shard] = predictions.new_tensor(shard_predictions)
        return context.all_reduce_sum(predictions).cpu().numpy()

    def _save_checkpoints(self) -> None:
        eval_model = self.train_step.prepare_eval_model()
        raw_model = self.train_step.model
        if not all(value.isfinite().all() for value in raw_model.state_dict().values()):
            raise self._build_divergence_error()
        self.context.run_on_main_process(
            lambda: self._write_files(eval_model, None if raw_model is eval_model else raw_model)
        )

    def _write_files(self, eval_model: ModelAdapter, raw_model: ModelAdapter | None) -> None:
        state, dataset = self.state, self.dataset
        checkpoint = Checkpoint(eval_model, dataset.preprocessing, dataset.labels, dataset.held_out)
        # `last.pth` is written after `best.pth`, so a run that is killed between the two writes
        # repeats the steps since the previous `last.pth`.
        is_epoch_boundary = bool(state.history) and not state.images
        if is_epoch_boundary and state.best is state.history[-1]:
            checkpoint.save(self._run_directory / BEST_CHECKPOINT)
        trainer_state = {
            "run": state.model_dump(),
            "learner": self.train_step.state_dict(),
            "batches": self.data_loader.state_dict(),
        }
        last_checkpoint = replace(checkpoint, trainer=trainer_state, raw=raw_model)
        last_checkpoint.save(self._run_directory / LAST_CHECKPOINT)
        if is_epoch_boundary:
            with suppress(InputError):  # On Windows, a spreadsheet program may lock the file.
                charts.write_metrics(self._run_directory, state.history)

    def _should_compile(self) -> bool:
        """Return `recipe.compile`, or by default whether a GPU run amortizes compilation."""
        recipe = self.state.recipe
        if recipe.compile is not None:
            return recipe.compile
        return (
            self.context.device.type == "cuda"
            and self.schedule.step_count >= _MIN_STEPS_TO_COMPILE
            and (recipe.minutes or math.inf) >= _MIN_MINUTES_TO_COMPILE
            and importlib.util.find_spec("triton") is not None
        )

    def _build_divergence_error(self) -> DivergedError:
        return DivergedError(
            f"Training diverged at step {self.state.step + 1}. "
            f"{self._run_directory / LAST_CHECKPOINT} has an earlier state: continue with --resume "
            "and a lower --learning-rate."
        )


def _format_epoch(epoch: Epoch) -> str:
    line = f"Epoch {epoch.epoch:g}: loss {epoch.loss:.3f}"
    return line if epoch.val_top1 is None else f"{line}, validation top-1 {epoch.val_top1:.2f}%"
