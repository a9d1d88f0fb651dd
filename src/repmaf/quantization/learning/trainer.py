"""Block reconstruction, and then rounds of quantization-aware distillation from the float model."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import numpy as np
import torch
from torch import Tensor

from repmaf.data.preprocessing import Pixels
from repmaf.data.splits import Splits
from repmaf.manifest.inputs import InputSpec
from repmaf.progress import Progress
from repmaf.quantization.divergence import Divergence
from repmaf.quantization.learning.reconstruction import reconstruct_blocks
from repmaf.quantization.learning.resume_file import LearningState, State
from repmaf.quantization.learning.simulator import QuantizationSimulator
from repmaf.quantization.parameters import QuantizationParameters
from repmaf.utils.allocator import configure_for_training
from repmaf.utils.strided_convolutions import SubsamplingMode

_MAX_IMAGE_BYTES = 2**29
_BATCH_PIXELS = 8 * 128 * 128
_MAX_BATCH_SIZE = 64
_RECONSTRUCTION_BATCHES = 16
_RECONSTRUCTION_FRACTION = 0.3  # Of the remaining time, at most.
_FIRST_ROUND_STEPS = 128  # Each round is twice as long as the one before.
_LEARNING_RATE = 0.02
_GRADIENT_NORM = 1e-4
_MAX_FAILED_ROUNDS = 3
_MAX_SHIFT = 1 / 8  # Of an image's side.


class QuantizationTrainer:
    """The training of a simulator's parameters. It needs no labels.

    Args:
        simulator: The model to train.
        state: The position to continue from, which is updated after every step.
        splits: The source of the training images.
        spec: The model's input.
        divergence: The loss.
        progress: Updated after every step.
        on_step: Called after every step, to save `state` if that is due.
    """

    def __init__(
        self,
        simulator: QuantizationSimulator,
        state: LearningState,
        splits: Splits,
        spec: InputSpec,
        divergence: Divergence,
        progress: Progress,
        on_step: Callable[[], None],
    ) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._simulator = simulator.to(self.device)
        self._state = state
        self._spec = spec
        self._divergence = divergence
        self._progress = progress
        self._on_step = on_step
        self._pixels = _load_training_images(splits)
        self._batch_size = int(np.clip(_BATCH_PIXELS // np.prod(spec.size), 2, _MAX_BATCH_SIZE))

    @property
    def has_converged(self) -> bool:
        """Whether several rounds, at ever lower rates, have not lowered the divergence."""
        return self._state.position.failed_rounds >= _MAX_FAILED_ROUNDS

    def get_state(self) -> State:
        """Return a copy of the current parameters."""
        return {name: x.cpu().numpy().copy() for name, x in self._simulator.state_dict().items()}

    def iterate_parameters(
        self, measure: Callable[[QuantizationParameters], float], deadline: float, threads: int
    ) -> Iterator[QuantizationParameters]:
        """Yield parameters with an ever lower value of `measure`, until the monotonic `deadline`.

        The best parameters of a resumed export are yielded only after more training, since that
        export may have failed the accuracy gate with them.
        """
        state, simulator = self._state, self._simulator
        self._load_state(state.best)
        state.best, best = self.get_state(), simulator.export_parameters()
        best_divergence = measure(best)
        is_pending = bool(state.position.blocks)
        self._load_state(state.current)
        while time.monotonic() < deadline and not self.has_converged:
            is_round = state.position.is_reconstructed
            with _configure_torch(threads):
                (self._distill_round if is_round else self._reconstruct_blocks)(deadline)
            candidate = simulator.export_parameters()
            is_finite = all(x.isfinite().all() for x in simulator.parameters())
            divergence = measure(candidate) if is_finite else np.inf
            if divergence < best_divergence:
                state.best, best, best_divergence, is_pending = (
                    self.get_state(),
                    candidate,
                    divergence,
                    True,
                )
            else:
                self._load_state(state.best)
                self._advance(failed_rounds=is_round)
            if is_pending:
                is_pending = False
                yield best
        if is_pending:
            yield best

    def _load_state(self, state: State) -> None:
        if state:
            self._simulator.load_state_dict({x: torch.from_numpy(y) for x, y in state.items()})

    def _advance(self, **increments: int) -> None:
        position = self._state.position
        changes = {name: getattr(position, name) + x for name, x in increments.items()}
        self._state.position = position.copy_with(**changes)
        self._on_step()

    def _reconstruct_blocks(self, deadline: float) -> None:
        now, size = time.monotonic(), min(self._batch_size, max(1, len(self._pixels) // 4))
        pixels = self._pixels[: size * _RECONSTRUCTION_BATCHES]
        batches = [self._prepare_batch(pixels[x : x + size]) for x in range(0, len(pixels), size)]
        deadline = now + _RECONSTRUCTION_FRACTION * (deadline - now)
        first_index = self._state.position.blocks
        for fraction in reconstruct_blocks(
            self._simulator, batches, self._compute_loss, first_index, deadline
        ):
            self._progress.update("INT8: reconstructing blocks", fraction)
            self._advance(blocks=1)
        self._state.position = self._state.position.copy_with(is_reconstructed=True)

    def _distill_round(self, deadline: float) -> None:
        """Train end to end, with a rate that decays to 0 by the round's end or by `deadline`."""
        simulator, position = self._simulator, self._state.position
        step_count = _FIRST_ROUND_STEPS * 2**position.rounds
        peak_rate = _LEARNING_RATE / 2**position.failed_rounds
        optimizer = torch.optim.Adam(simulator.parameters(), eps=1e-14, fused=True)
        start = time.monotonic()
        for step in count(position.round_steps):
            fraction = max(step / step_count, (time.monotonic() - start) / (deadline - start))
            if fraction >= 1:
                break
            self._progress.update(f"INT8: distilling, round {position.rounds + 1}", fraction)
            optimizer.param_groups[0]["lr"] = peak_rate * (1 - fraction)
            inputs = {simulator.input: self._prepare_batch(self._sample_images())}
            with torch.no_grad():
                expected = simulator.run_nodes(simulator.nodes, inputs, simulator.outputs, False)
            actual = simulator.run_nodes(simulator.nodes, inputs, simulator.outputs, True)
            self._compute_loss(list(actual.values()), list(expected.values())).backward()  # type: ignore[no-untyped-call]
            # Every step gets the same norm, since a few images have very large gradients.
            torch.nn.utils.clip_grad_norm_(simulator.parameters(), _GRADIENT_NORM)
            optimizer.step()
            optimizer.zero_grad()
            self._advance(steps=1, round_steps=1)
        self._advance(rounds=1, round_steps=-self._state.position.round_steps)

    def _compute_loss(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
        batches = ([x.flatten(0, 1) for x in outputs] for outputs in (actual, expected))
        loss: Tensor = self._divergence.function(torch, *batches)
        return loss

    def _sample_images(self) -> Pixels:
        """Return shifted and flipped images. The float model computes their targets."""
        generator = np.random.default_rng(self._state.position.steps)
        pixels = self._pixels[generator.integers(len(self._pixels), size=self._batch_size)]
        pixels[::2] = pixels[::2, :, ::-1]
        limits = (_MAX_SHIFT * np.array(self._spec.size)).astype(int)
        return np.roll(pixels, generator.integers(-limits, limits + 1), axis=(1, 2))

    def _prepare_batch(self, pixels: Pixels) -> Tensor:
        (values,) = self._spec.prepare_inputs(pixels).values()
        return torch.from_numpy(np.array(values)).to(self.device).float()[:, None]


def _load_training_images(splits: Splits) -> Pixels:
    batches, byte_count = [], 0
    for images in splits.iterate_training_batches(64):
        batches.append(images.pixels)
        if (byte_count := byte_count + images.pixels.nbytes) > _MAX_IMAGE_BYTES:
            break
    return np.concatenate(batches)


@contextmanager
def _configure_torch(threads: int) -> Iterator[None]:
    previous_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with configure_for_training(), SubsamplingMode(), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(previous_threads)
