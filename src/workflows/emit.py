"""Writes a pick as a source file of its own."""

from pathlib import Path

from ..backends import BACKENDS
from ..model.answers import Selection


def emit_source(selection: Selection, path: Path) -> None:
    config = selection.best.config
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(BACKENDS[config.backend].emit(config, selection.problem, path.name), encoding="utf-8")
