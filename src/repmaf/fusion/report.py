"""The report of a fusion, and the log that a pass collects for it."""

from dataclasses import dataclass, field

from repmaf.utils.records import Record


class FusionReport(Record):
    """The model's size before and after fusion, and the outcome for each module."""

    parameters_before: int
    parameters_after: int
    convolutions_before: int
    convolutions_after: int
    fused: dict[str, tuple[str, ...]]  # For each new layer, the modules that it replaces.
    unfused: dict[str, str]  # For each module that was not fused, the reason.


@dataclass
class FusionLog:
    """The `fused` and `unfused` fields of a FusionReport, while a pass is running."""

    fused: dict[str, tuple[str, ...]] = field(default_factory=dict)
    unfused: dict[str, str] = field(default_factory=dict)

    def record_unfused_reason(self, name: str, reason: str) -> None:
        """Append `reason` to the unfused reasons of the module `name`, which may have several."""
        previous_reasons = self.unfused.setdefault(name, reason)
        if reason not in previous_reasons:
            self.unfused[name] = f"{previous_reasons}; {reason}"
