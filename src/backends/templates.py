"""Renders the templates of generated source."""

import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jinja2 import Template

ORDER_NAMES = {"T": "row-major", "N": "column-major"}


@cache
def template(path: Path) -> "Template":
    from jinja2 import StrictUndefined, Template  # a pick needs no templates, and should not wait for them

    return Template(path.read_text(), undefined=StrictUndefined, keep_trailing_newline=True)


def harmless(file_name: str) -> str:
    """The name goes into a comment and a shell command, and must not be able to leave either."""
    return re.sub(r"[^\w .+-]|^-", "_", file_name)
