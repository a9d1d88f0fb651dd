"""Progress reporting for long jobs."""


class Progress:
    """A progress listener that ignores all events. The command line's subclass draws a bar."""

    def update(self, description: str, fraction: float) -> None:
        """Report that the step `description` is `fraction` complete, from 0 to 1."""

    def log(self, message: str) -> None:
        """Report a `message` that should stay visible after the step ends."""


SILENT = Progress()
