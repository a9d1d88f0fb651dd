"""The progress bar on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import rich.progress

from repmaf.cli.terminal import create_console, escape_control_characters
from repmaf.progress import Progress


class _ProgressBar(Progress):
    def __init__(self, bar: rich.progress.Progress) -> None:
        self._bar = bar
        self._task_id = bar.add_task("", total=1)
        self._fraction = 0.0

    def update(self, task: str, done: float) -> None:
        if done < self._fraction:
            self._bar.reset(self._task_id)
        self._fraction = done
        self._bar.update(self._task_id, description=task, completed=done)

    def log(self, message: str) -> None:
        self._bar.console.print(escape_control_characters(message))


@contextmanager
def show_progress_bar() -> Iterator[Progress]:
    """Yield a Progress that logs to standard error, and draws a bar if that is a terminal."""
    console = create_console(stderr=True)
    # The refresh rate is low because the drawing thread competes with the code being timed.
    bar = rich.progress.Progress(console=console, transient=True, refresh_per_second=2)
    with bar if console.is_terminal else nullcontext():
        yield _ProgressBar(bar)
