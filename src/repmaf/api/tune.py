"""`repmaf.tune`."""

from repmaf.exporting.command import run_tune
from repmaf.exporting.schema import ExportReport
from repmaf.options.base import expand_options
from repmaf.options.export import TuneOptions


@expand_options(TuneOptions)
def tune(options: TuneOptions) -> ExportReport:
    """Write the exact rewrite of an FP32 ONNX file that is fastest on this machine.

    PyTorch is needed only to fuse the parallel branches of another exporter's file.

    Args:
        artifact: The FP32 ONNX file, from repmaf or from any other exporter. A tuned file is tuned
            again from its original graph.
        output: The path of the tuned file. By default, `artifact` with the suffix .tuned.onnx.
        batch: The batch size to optimize for. The tuned file still runs any batch size.
        runtime: The runtime to optimize for. By default, ONNX Runtime.
        threads: The number of CPU threads.
        progress: Receives progress updates.

    Returns:
        The description of the tuned file, and the results of tuning and of the parity check.

    Raises:
        ParityError: If the parity check fails. Nothing is written.
        InputError: If `artifact` is not an FP32 ONNX file, or an option is invalid.
        RuntimeUnavailableError: If `runtime` can't run on this machine.
    """
    return run_tune(options)
