"""The base class of every spec, manifest and report."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from typing_extensions import Self

from repmaf.errors import InputError
from repmaf.utils.text import suggest_close_match


class Record(BaseModel):
    """An immutable pydantic model that rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls, fields: Any, subject: str) -> Self:
        """Validate values that come from a user or a file.

        Args:
            fields: The values, by field name.
            subject: The noun phrase that follows "Invalid" in the error message.

        Returns:
            The validated record.

        Raises:
            InputError: For the first unknown key, or else for the first invalid value.
        """
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            details = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
            field = ".".join(map(str, details["loc"]))
            if details["type"] == "extra_forbidden" and len(details["loc"]) == 1:
                hint = (
                    suggest_close_match(field, cls.model_fields)
                    or f" Keys: {', '.join(cls.model_fields)}."
                )
                raise InputError(f"Invalid {subject}: unknown key {field!r}.{hint}") from None
            prefix = f"{field}: " if field else ""
            message = details["msg"].removeprefix("Value error, ")
            raise InputError(f"Invalid {subject}: {prefix}{message}.") from None

    def copy_with(self, **changes: Any) -> Self:
        """Return a validated copy in which `changes`, including None, replace the fields."""
        return self.parse({**dict(self), **changes}, type(self).__name__)


def drop_none(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `values` that are not None, such as the options that a user set."""
    return {name: value for name, value in values.items() if value is not None}
