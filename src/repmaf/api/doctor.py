"""`repmaf.doctor`."""

from repmaf.workflows.diagnostics import DoctorReport, run_doctor


def doctor() -> DoctorReport:
    """Check which runtimes are available on this machine.

    Returns:
        The machine's description, each runtime's version or the reason that it is unavailable,
        and any conflicts between installed packages.
    """
    return run_doctor()
