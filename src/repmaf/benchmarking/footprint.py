"""The load time and peak memory of a model, measured in a dedicated subprocess."""

import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

from repmaf.backends.runtimes import load_session_class
from repmaf.backends.session import SessionOptions
from repmaf.errors import InputError, RepmafError, RuntimeUnavailableError
from repmaf.manifest.inputs import InputSpec
from repmaf.utils.records import Record

_RUN_COUNT = 2  # A runtime may plan its memory from the first run.


class FootprintJob(Record):
    """The request that the subprocess reads from its standard input."""

    runtime: str
    path: Path
    input_spec: InputSpec
    batch_size: int
    options: SessionOptions


class Footprint(Record):
    """The load time and peak memory of one model at one batch size."""

    load_seconds: float  # The time to create a session, with the runtime already imported.
    peak_memory_bytes: int  # Host memory of the whole process, after two batches.


def measure_footprint(job: FootprintJob) -> Footprint:
    """Run `job` in a subprocess, and raise InputError if that fails or runs out of memory."""
    # Exclude the working directory, so that a user's file such as onnx.py cannot shadow a library.
    search_path = [entry for entry in sys.path if Path(entry) not in (Path(), Path.cwd())]
    program = f"import sys; sys.path = sys.argv[1:]; import {__name__} as job; job.main()"
    process = subprocess.run(
        [sys.executable, "-c", program, *search_path],
        input=job.model_dump_json().encode(),
        capture_output=True,
    )
    if process.returncode:
        reason = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if process.returncode == RuntimeUnavailableError.exit_code:
            raise RuntimeUnavailableError(reason)
        raise InputError(
            f"The model failed to run at batch size {job.batch_size}: {reason or 'out of memory'}."
        )
    return Footprint.model_validate_json(process.stdout.splitlines()[-1])


def _measure_command_in_process(job: FootprintJob) -> Footprint:
    session_class = load_session_class(job.runtime)
    start_time = time.perf_counter()
    with session_class.load_model(job.path, job.options) as session:
        load_seconds = time.perf_counter() - start_time
        for _ in range(_RUN_COUNT):
            session.run(job.input_spec.build_example_inputs(job.batch_size))
    return Footprint(load_seconds=load_seconds, peak_memory_bytes=_get_peak_memory())


def _get_peak_memory() -> int:
    """Return the peak resident set size of this process, in bytes."""
    if sys.platform == "linux":
        # getrusage would include the parent's peak.
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    elif sys.platform == "win32":  # noqa: RET505
        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    """Read a `FootprintJob` from standard input, and print its `Footprint` as JSON."""
    try:
        job = FootprintJob.model_validate_json(sys.stdin.buffer.read())
        print(_measure_command_in_process(job).model_dump_json())
    except RepmafError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
