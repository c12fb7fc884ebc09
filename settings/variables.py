"""Turning the text of CORPUSMILL_* variables into the values of options."""

from typing import Any

from pydantic.fields import FieldInfo
from pydantic_settings import EnvSettingsSource

from corpusmill.settings.model import Settings


class NotJson(Exception):
    """Holds a field's name. It is no ValueError, which pydantic-settings would reword or ignore."""


class Variables(EnvSettingsSource):
    """Called, it gives the options that are set by `texts`: the variables' values, by field name."""

    def __init__(self, texts: dict[str, str]) -> None:
        super().__init__(Settings)  # type: ignore[arg-type]  # As a BaseSettings, it would read variables itself.
        self.env_vars = texts

    def decode_complex_value(self, field_name: str, field: FieldInfo, value: Any) -> Any:
        """A list is JSON, or items between commas."""
        if not value.startswith(("[", "{")):
            return [item.strip() for item in value.split(",")]
        try:
            return super().decode_complex_value(field_name, field, value)
        except ValueError:
            raise NotJson(field_name) from None
