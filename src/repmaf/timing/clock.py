"""Interleaved timing. Candidates alternate in short rounds, so system load affects them equally."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from repmaf.progress import SILENT, Progress

Key = TypeVar("Key")
RoundDurations = list[list[float]]  # For each round, the duration of each call in seconds.

_MIN_ROUNDS = 5
_WARM_UP_ROUNDS = 2
_MAX_TIME_SLICE_SECONDS = 0.05


def time_interleaved(
    candidates: Mapping[Key, Callable[[], object]], seconds: float, progress: Progress = SILENT
) -> dict[Key, RoundDurations]:
    """Warm up `candidates`, then time them in alternating rounds for about `seconds` in total."""
    time_slice = min(_MAX_TIME_SLICE_SECONDS, seconds / (_MIN_ROUNDS * len(candidates)))
    for call in candidates.values():
        for _ in range(_WARM_UP_ROUNDS):
            _time_calls(call, time_slice)
    rounds: dict[Key, RoundDurations] = {key: [] for key in candidates}
    order = list(candidates)
    start_time = time.perf_counter()
    while True:
        elapsed = time.perf_counter() - start_time
        if elapsed >= seconds and len(rounds[order[0]]) >= _MIN_ROUNDS:
            return rounds
        progress.update("Timing", min(1, elapsed / seconds))
        for key in order:
            rounds[key].append(_time_calls(candidates[key], time_slice))
        order.reverse()  # So that the same candidate doesn't always run first.


def _time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """Repeat `call` for `seconds`, at least once, and return each call's duration."""
    durations: list[float] = []
    start = time.perf_counter()
    deadline = start + seconds
    while not durations or start < deadline:
        call()
        end = time.perf_counter()
        durations.append(end - start)
        start = end
    return durations
