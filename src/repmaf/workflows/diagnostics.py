"""Diagnosis of the installation: which runtimes are available, and conflicting packages."""

from repmaf.backends.onnx import ONNX_RUNTIME_BUILDS
from repmaf.backends.registry import RUNTIMES, list_packages
from repmaf.backends.runtimes import explain_unavailability, load_session_class
from repmaf.timing.machine import Machine, describe_machine
from repmaf.utils.records import Record


class RuntimeStatus(Record):
    """The availability of one runtime."""

    name: str
    works: bool
    detail: str  # Its version and device, or the reason that it is unavailable.


class DoctorReport(Record):
    """The result of `repmaf.doctor`."""

    machine: Machine
    runtimes: tuple[RuntimeStatus, ...]
    problems: tuple[str, ...]


def run_doctor() -> DoctorReport:
    """Check every runtime, as `repmaf.doctor` documents."""
    machine = describe_machine(list_packages())
    problems = []
    builds = [name for name in ONNX_RUNTIME_BUILDS if name in machine.versions]
    if len(builds) > 1:
        problems.append(
            f"{' and '.join(builds)} are installed together, and overwrite each other's files. "
            f"Run `pip uninstall {' '.join(builds)}`, then install one."
        )
    runtimes = tuple(map(_check_runtime, RUNTIMES))
    return DoctorReport(machine=machine, runtimes=runtimes, problems=tuple(problems))


def _check_runtime(name: str) -> RuntimeStatus:
    if reason := explain_unavailability(name):
        return RuntimeStatus(name=name, works=False, detail=reason)
    return RuntimeStatus(name=name, works=True, detail=load_session_class(name).describe_runtime())
