"""The errors that are shown to a user as one line."""

from importlib import import_module
from types import ModuleType


class GemmpickError(Exception):
    """Something that the user can put right: a missing tool, a damaged file, no GPU."""


class InputError(GemmpickError, ValueError):
    """A field that is wrong, or has a value that does not work yet."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(field, cause)
        self.field = field
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}"


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise GemmpickError(f"this needs {module}: install gemmpick's `{extra}` extra") from error
