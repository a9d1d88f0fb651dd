"""Errors that a user can act on. Any other exception is a bug, and keeps its traceback."""

from collections.abc import Collection


class RepmafError(Exception):
    """The base class of repmaf's errors. The CLI prints the message and exits with `exit_code`."""

    exit_code: int


class ParityError(RepmafError):
    """A failed parity, accuracy or speed check. `report` contains any measurements."""

    exit_code = 1

    def __init__(self, message: str, report: object = None) -> None:
        super().__init__(message)
        self.report = report


class InputError(RepmafError):
    """An invalid input, option or usage."""

    exit_code = 2


class DivergedError(InputError):
    """A training loss that is not finite."""


class UnsupportedOperatorError(InputError):
    """An ONNX node that a format can't represent. `value_name` is the node's first output.

    The message states only the cause. The export adds the module's location and a remedy.
    """

    def __init__(self, message: str, value_name: str | None = None) -> None:
        super().__init__(message)
        self.value_name = value_name

    def add_location(self, location: str, format_title: str) -> InputError:
        """Return the complete error, for the module at `location` and the target format."""
        return InputError(
            f"Can't export {location} to {format_title}: {str(self).rstrip('.')}. Replace it with "
            "layers that docs/layers.md lists for that format, or end the model before it and "
            "compute it in the app."
        )


class RuntimeUnavailableError(RepmafError):
    """A runtime or converter that is missing, or can't run on this machine."""

    exit_code = 3


class InterruptedRunError(RepmafError):
    """An interrupt (Ctrl-C) of a job that can be resumed."""

    exit_code = 130


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise InputError, naming the option `name`, if `value` is not in `choices`."""
    if value not in choices:
        raise InputError(f"Unknown {name} {value!r}. Choose from: {', '.join(map(str, choices))}.")


def require_range(name: str, value: float, minimum: float, maximum: float) -> None:
    """Raise InputError, naming the option `name`, unless `minimum` <= `value` <= `maximum`."""
    if not minimum <= value <= maximum:
        raise InputError(f"{name} must be from {minimum} to {maximum}, not {value}.")


OUTPUT_SHAPE_RULE = (
    "Each output must have the batch first, and a fixed size otherwise: return the raw boxes and "
    "export with --task detect --nms N instead of applying NMS or a score threshold in the model, "
    "and pass a dimension to squeeze()."
)
