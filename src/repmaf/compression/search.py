"""The compression search: rounds of pruning, distillation and evaluation within a time budget.

After a student passes, the next round prunes it further. After one fails, the next round bisects
the latency between it and the last student that passed, or the teacher.
"""

import copy
import math
import time
from dataclasses import dataclass
from functools import lru_cache

from repmaf.backends.pytorch.cuda_graph import WARM_UP_CALLS
from repmaf.compression.candidate_evaluator import CandidateEvaluator
from repmaf.compression.distillation import DistillationDataset, Distiller
from repmaf.compression.network_config import describe_network, get_network_config
from repmaf.compression.planning import LatencyFunction, find_pruning_plan
from repmaf.compression.pruning import Pruner
from repmaf.compression.resume_state import ResumeState, SearchRound
from repmaf.errors import DivergedError
from repmaf.models.network import Network
from repmaf.progress import Progress

_PLANNING_TIME_FRACTION = 0.06
_PRUNING_SAMPLE_PIXELS = 2**18

# Target latencies, relative to that of the network being pruned.
_AGGRESSIVE_LATENCY_RATIO = 1 / 11  # For the first round, if the budget allows recovery.
_CONSERVATIVE_LATENCY_RATIO = 1 / 2  # For the first round, if the budget is too small for that.
_LATENCY_RATIO_AFTER_PASS = 0.6
_MAX_LATENCY_RATIO = 0.9  # A smaller latency reduction does not justify a round.
_MIN_ROUND_FRACTION_FOR_AGGRESSIVE = 0.1  # The fraction of a full round that must fit the budget.

# A full round has this many epochs, clamped to this range of image counts.
_EPOCHS_PER_ROUND = 25
_IMAGES_PER_ROUND_RANGE = (100_000, 2_000_000)

# Early stopping checks the accuracy at these fractions of a round. If the student has recovered or
# is far over the limit, the schedule is shortened to a multiple of the elapsed time.
_EARLY_STOP_FRACTIONS = (0.1, 0.3, 0.6)
_EARLY_STOP_TIME_MULTIPLIER = 1.3
_MAX_RECOVERABLE_EXCESS_DROP = 15  # Percentage points over the limit.


@dataclass
class CompressionSearch:
    """A search for the fastest student that passes `evaluator`, recorded in `state`."""

    teacher: Network
    dataset: DistillationDataset
    evaluator: CandidateEvaluator
    predict_latency: LatencyFunction
    state: ResumeState
    budget_seconds: float
    export_seconds: float
    progress: Progress

    def __post_init__(self) -> None:
        height, width = self.dataset.preprocessing.size
        sample_fraction = min(1, self.budget_seconds / 600)  # A short budget reduces the sample.
        sample_count = max(4, round(_PRUNING_SAMPLE_PIXELS / (height * width) * sample_fraction))
        self._get_pruner = lru_cache(1)(lambda source: Pruner(source, self.dataset, sample_count))
        min_images, max_images = _IMAGES_PER_ROUND_RANGE
        image_count = _EPOCHS_PER_ROUND * len(self.dataset.pixels)
        self._images_per_round = min(max(image_count, min_images), max_images)

    def run_rounds(self) -> None:
        """Finish any interrupted round, then run rounds until no time or target latency remains."""
        rounds = self.state.rounds
        if rounds and not rounds[-1].candidate:
            self._complete_round(rounds[-1])
        while search_round := self._start_round():
            self._complete_round(search_round)

    def _start_round(self) -> SearchRound | None:
        """Prune the next student and append its round, or return None if the search is over."""
        rounds = self.state.rounds
        seconds = self._estimate_available_seconds(rounds[-1].student if rounds else None)
        if rounds and seconds < max(self.export_seconds, 0.03 * self.budget_seconds):
            return None
        student = self._prune_next_student(seconds)
        if student is None:
            return None
        rounds.append(SearchRound(student, self._estimate_available_seconds(student)))
        self.state.save_file()
        return rounds[-1]

    def _complete_round(self, search_round: SearchRound) -> None:
        """Distill and evaluate the student of `search_round`.

        If distillation diverges, the student's initial weights are restored and evaluated.
        """
        student = search_round.student
        initial_weights = copy.deepcopy(student.state_dict())
        try:
            self._distill_student(search_round)
        except DivergedError as error:
            student.load_state_dict(initial_weights)
            self._record_divergence(student, error)
        self._update_progress("Evaluating the student in INT8")
        candidate = self.evaluator.evaluate_round(search_round)
        self.state.save_file()
        self.progress.log(
            f"{candidate.shape}: {candidate.speedup:.1f}x speedup, "
            f"accuracy drop {candidate.drop.value:.2f} points."
        )

    def _prune_next_student(self, available_seconds: float) -> Network | None:
        """Return the next pruned student, or None if no target latency remains.

        Its predicted latency is below that of the last student that passed, or of the teacher, and
        above that of every faster student that failed.
        """
        rounds = self.state.rounds
        deadline = time.monotonic() + _PLANNING_TIME_FRACTION * available_seconds
        passed = [entry.student for entry in rounds if entry.candidate and entry.candidate.passed]
        failed = [entry.student for entry in rounds if entry.student not in passed]
        source = passed[-1] if passed else self.teacher
        upper_bound = self._predict_network_latency(source)
        failed_latencies = map(self._predict_network_latency, failed)
        lower_bound = max((x for x in failed_latencies if x < upper_bound), default=0)
        if not rounds:
            target = self._choose_first_target(available_seconds)
        elif lower_bound:
            target = math.sqrt(lower_bound * upper_bound)
        else:
            target = _LATENCY_RATIO_AFTER_PASS * upper_bound
        if target > _MAX_LATENCY_RATIO * upper_bound:
            return None
        self._update_progress("Pruning")
        plan = find_pruning_plan(self._get_pruner(source), self.predict_latency, target, deadline)
        is_within_bounds = lower_bound < self.predict_latency(plan.config) < upper_bound
        return plan.network if is_within_bounds else None

    def _choose_first_target(self, available_seconds: float) -> float:
        """Return the first round's target latency, which depends on `available_seconds`.

        The aggressive target is used if that time is sufficient to recover the accuracy, and the
        conservative target otherwise.
        """
        teacher_latency = self._predict_network_latency(self.teacher)
        aggressive_target = _AGGRESSIVE_LATENCY_RATIO * teacher_latency
        conservative_target = _CONSERVATIVE_LATENCY_RATIO * teacher_latency
        pruner = self._get_pruner(self.teacher)
        probe = find_pruning_plan(pruner, self.predict_latency, aggressive_target, deadline=0)
        try:
            image_count = self._measure_throughput(probe.network) * available_seconds
        except DivergedError as error:
            self._record_divergence(probe.network, error)
            return conservative_target
        has_time = image_count >= _MIN_ROUND_FRACTION_FOR_AGGRESSIVE * self._images_per_round
        return aggressive_target if has_time else conservative_target

    def _measure_throughput(self, student: Network) -> float:
        """Distill `student` for a few steps, and return the number of images per second."""
        distiller = Distiller(student, self.dataset, seed=0)
        # On a GPU, the first steps select kernels, and are much slower.
        for _ in range(WARM_UP_CALLS + 1 if self.dataset.device.type == "cuda" else 1):
            distiller.run_step(0)
        start_time = time.monotonic()
        image_count = sum(distiller.run_step(0) for _ in range(3))
        return image_count / (time.monotonic() - start_time)

    def _distill_student(self, search_round: SearchRound) -> None:
        student = search_round.student
        seed = search_round.image_count + len(self.state.rounds)
        distiller = Distiller(student, self.dataset, seed)
        description = f"Distilling {describe_network(student)}"
        start_time = time.monotonic() - search_round.elapsed_seconds
        # A resumed round has less time, because loading the data and the teacher was repeated.
        max_seconds = search_round.elapsed_seconds + self._estimate_available_seconds(student)
        search_round.planned_seconds = max(min(search_round.planned_seconds, max_seconds), 1e-3)
        pending_checks = list(_EARLY_STOP_FRACTIONS)
        while (fraction := self._compute_round_fraction(search_round)) < 1:
            search_round.image_count += distiller.run_step(fraction)
            elapsed = time.monotonic() - start_time
            search_round.elapsed_seconds = elapsed
            if pending_checks and fraction > pending_checks[0]:
                pending_checks = [check for check in pending_checks if check > fraction]
                if self._should_stop_early(student):
                    search_round.planned_seconds = elapsed * _EARLY_STOP_TIME_MULTIPLIER
                    pending_checks = []
            self._update_progress(description)
            self.state.save_state_periodically()

    def _compute_round_fraction(self, search_round: SearchRound) -> float:
        time_fraction = search_round.elapsed_seconds / search_round.planned_seconds
        return max(time_fraction, search_round.image_count / self._images_per_round)

    def _should_stop_early(self, student: Network) -> bool:
        """Return whether the accuracy drop of `student` is within the limit or is unrecoverable."""
        drop = self.evaluator.estimate_accuracy_drop(student, self.dataset)
        max_drop = self.evaluator.max_drop
        return drop.high <= max_drop or drop.low > max_drop + _MAX_RECOVERABLE_EXCESS_DROP

    def _record_divergence(self, student: Network, error: DivergedError) -> None:
        note = f"{describe_network(student)}: {error} Its updates were discarded."
        self.state.notes.append(note)
        self.progress.log(note)

    def _estimate_available_seconds(self, student: Network | None) -> float:
        """Return the remaining budget, minus the time to evaluate and test a similar `student`."""
        reserved_seconds = self.export_seconds + 3
        if student is not None:
            # The equivalent number of INT8 inferences. Some passes run in float, and are slower.
            inference_count = 8 * self.evaluator.image_count + 6000
            reserved_seconds += inference_count * self._predict_network_latency(student)
        return 0.99 * self.budget_seconds - self.state.elapsed_seconds - reserved_seconds

    def _predict_network_latency(self, network: Network) -> float:
        return self.predict_latency(get_network_config(network))

    def _update_progress(self, description: str) -> None:
        self.progress.update(description, self.state.elapsed_seconds / self.budget_seconds)
