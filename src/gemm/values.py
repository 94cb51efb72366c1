"""Checks of single values, shared by requests and configurations."""

from collections.abc import Collection, Mapping
from numbers import Integral
from reprlib import repr as brief

from .errors import InputError

MAX_SIZE = 2**31 - 1


def integer(field: str, value: object, low: int = 1, high: int = MAX_SIZE) -> int:
    if type(value) is int:
        number = value
    elif not isinstance(value, bool) and (
        isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    ):
        number = int(value)
    else:
        raise InputError(field, f"must be a whole number, not {brief(value)}")
    if not low <= number <= high:
        shown = number if abs(number) < 10**30 else "a number of over 30 digits"
        raise InputError(field, f"must be from {low} to {high}, not {shown}")
    return number


def boolean(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(field, f"must be true or false, not {brief(value)}")
    return value


def choice(field: str, value: object, names: Collection[str], aliases: Mapping[str, str] = {}) -> str:
    """One of `names`, given in any letter case or by an alias."""
    if isinstance(value, str):
        if value in names:
            return value
        spelling = value.strip().lower()
        for name in (aliases.get(spelling, spelling), spelling.upper()):
            if name in names:
                return name
    raise InputError(field, f"must be one of {', '.join(names)}, not {brief(value)}")


def reject_unknown(fields: Collection[str], known: Collection[str]) -> None:
    for field in fields:
        if field not in known:
            raise InputError(str(field)[:80], f"unknown field; the fields are {', '.join(known)}")
