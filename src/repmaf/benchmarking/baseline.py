"""Regression checks of a benchmark against the JSON report of an earlier run."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import ConfigDict

from repmaf.benchmarking.schema import BaselineChange, Measurement, is_peer_name
from repmaf.errors import InputError
from repmaf.timing.machine import Machine
from repmaf.timing.statistics import Estimate
from repmaf.types import Size
from repmaf.utils.files import read_header_bytes, translate_os_errors
from repmaf.utils.records import Record


class _PartialRecord(Record):
    """A record of only the compared fields, so that the report of any release can be parsed."""

    model_config = ConfigDict(extra="ignore")


class _BaselineTiming(_PartialRecord):
    images_per_second: Estimate


class _BaselineParity(_PartialRecord):
    runtime: str
    device: str
    precision: str


class _BaselineMeasurement(_PartialRecord):
    name: str
    batch: int
    host_copies: bool
    parity: _BaselineParity
    timing: _BaselineTiming
    speedup: Estimate | None


class _BaselineMachine(_PartialRecord):
    cpu: str
    vector_instructions: tuple[str, ...]


class _BaselinePreprocessing(_PartialRecord):
    size: Size


class _BaselineInput(_PartialRecord):
    preprocessing: _BaselinePreprocessing


class Baseline(_PartialRecord):
    """The fields of an earlier `BenchReport` that a regression check reads."""

    input: _BaselineInput
    threads: int
    machine: _BaselineMachine
    measurements: tuple[_BaselineMeasurement, ...]

    def require_comparable_run(
        self, machine: Machine, threads: int, batch_sizes: Sequence[int], compare: bool
    ) -> None:
        """Raise InputError if a run with these settings cannot be compared with the baseline.

        On another CPU, only the speedups over stock are comparable, which requires `compare`.
        """
        if threads != self.threads:
            raise InputError(
                f"The baseline ran with --threads {self.threads}, but this run has "
                f"--threads {threads}. Pass --threads {self.threads}."
            )
        baseline_sizes = {measurement.batch for measurement in self.measurements}
        if missing_sizes := set(batch_sizes) - baseline_sizes:
            raise InputError(
                f"The baseline has no batch size {min(missing_sizes)}. "
                f"Choose --batch from its sizes: {sorted(baseline_sizes)}."
            )
        has_speedups = compare and any(measurement.speedup for measurement in self.measurements)
        if not self._has_same_cpu(machine) and not has_speedups:
            raise InputError(
                f"The baseline is from another CPU ({self.machine.cpu}; this one is "
                f"{machine.cpu}). Record it again on this machine, or add --compare to both runs "
                "to compare their speedups over stock."
            )

    def require_input_size(self, size: Size) -> None:
        """Raise InputError if the baseline was timed at an input size other than `size`."""
        baseline_size = self.input.preprocessing.size
        if baseline_size != size:
            raise InputError(
                f"The baseline has input size {baseline_size[0]}x{baseline_size[1]}, but this "
                f"model has {size[0]}x{size[1]}. Record the baseline again with this model."
            )

    def compute_changes(
        self, measurements: Sequence[Measurement], machine: Machine, max_slowdown: float
    ) -> list[BaselineChange]:
        """Compare `measurements`, which have one batch size, with those of the baseline.

        Peers are not compared. `max_slowdown` is a percentage.
        """
        batch_size = measurements[0].batch
        previous = [
            measurement
            for measurement in self.measurements
            if measurement.batch == batch_size and not is_peer_name(measurement.name)
        ]
        current = [
            measurement for measurement in measurements if not is_peer_name(measurement.name)
        ]
        # If each run has one candidate, names are ignored, so that a loss of tuning is detected.
        ignores_names = len({x.name for x in previous}) == len({x.name for x in current}) == 1
        has_same_cpu = self._has_same_cpu(machine)
        changes = [
            _compute_change(before, after, max_slowdown)
            for after in current
            for before in previous
            if (ignores_names or before.name == after.name)
            and _is_comparable(before, after, has_same_cpu)
        ]
        if not changes:
            raise InputError(
                f"At batch size {batch_size}, the baseline measured other models, or used another "
                "runtime or device. Pass the same options to both runs."
            )
        return changes

    def _has_same_cpu(self, machine: Machine) -> bool:
        return self.machine == _BaselineMachine(**dict(machine))


def read_baseline(path: Path) -> Baseline:
    """Parse the benchmark report at `path`, or raise InputError."""
    read_header_bytes(path)
    try:
        with translate_os_errors("read", path):
            fields = json.loads(path.read_bytes())
    except (RecursionError, ValueError):
        raise InputError(
            f"--baseline {path} is not JSON. Write one with `repmaf bench --json FILE`."
        ) from None
    return Baseline.parse(fields, f"benchmark report in {path}")


def _is_comparable(before: _BaselineMeasurement, after: Measurement, has_same_cpu: bool) -> bool:
    """Return whether `before` and `after` have the same runtime, precision and `host_copies`.

    The runtime's version may differ. On other hardware, both must have a speedup over stock.
    """
    configurations = {
        (x.host_copies, x.parity.precision, x.parity.runtime.split(" ")[0]) for x in (before, after)
    }
    has_same_hardware = has_same_cpu and before.parity.device == after.parity.device
    has_speedups = bool(before.speedup and after.speedup)
    return len(configurations) == 1 and (has_same_hardware or has_speedups)


def _compute_change(
    before: _BaselineMeasurement, after: Measurement, max_slowdown: float
) -> BaselineChange:
    """Compare the speedups of `before` and `after` if both have one, or else their throughputs."""
    if before.speedup and after.speedup:
        unit = "times stock"
        previous, current = before.speedup, after.speedup
    else:
        unit = "images/s"
        previous, current = before.timing.images_per_second, after.timing.images_per_second
    return BaselineChange(
        name=after.name,
        batch=after.batch,
        measure=unit,
        before=previous,
        now=current,
        slower=current.high < previous.low * (1 - max_slowdown / 100),
    )
