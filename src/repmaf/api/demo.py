"""`repmaf.demo`."""

from repmaf.options.base import expand_options
from repmaf.options.demo import DemoOptions
from repmaf.workflows.demo import DemoReport, run_demo


@expand_options(DemoOptions)
def demo(options: DemoOptions) -> DemoReport:
    """Train, export, tune, verify and benchmark a small RepMAF on handwritten digits.

    Args:
        out: A new or empty directory in which to keep the files. Default: delete them.
        progress: Receives progress updates.

    Returns:
        The report of each step.

    Raises:
        InputError: If `out` is not empty, or is not writable.
        ParityError: If the export or its verification fails a check.
    """
    return run_demo(options)
