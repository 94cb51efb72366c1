"""Gives Inductor our pass, but only once the program itself has imported Inductor, which takes a second."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from ...gemm.problem import make_problem
from ...model.store import SHIPPED_MODEL
from .. import dispatch, fused_operators, torch_private  # noqa: F401  (a cached graph may call them)

_logger = logging.getLogger("gemmpick.fusion")


@cache
def _sources_digest() -> bytes:
    folder = Path(__file__).parent
    files = sorted([*folder.glob("*.py"), *folder.parent.glob("fused_*.py"), SHIPPED_MODEL])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def fingerprint() -> str:
    """Of all that the pass decides by, besides the graph and the GPU, which a compiler's own key has."""
    settings = dispatch.chooser.settings
    files = [os.stat(file) for file in (settings.model, settings.db) if file and os.path.exists(file)]
    stamps = [(each.st_size, each.st_mtime_ns) for each in files]
    state = settings, stamps, torch_private.sm_carveout(), torch_private.is_deterministic()
    return hashlib.sha256(_sources_digest() + repr(state).encode()).hexdigest()


class FusionPass:
    """Runs after the pass whose place it took, if any. A thread may still hold it once it is off."""

    is_on = False

    def __init__(self, former: Any) -> None:
        self.former = former

    def __call__(self, graph: Any) -> None:
        from .rewriting import fuse

        if self.former:
            self.former(graph)
        if self.is_on and not torch_private.is_compiling_ahead():  # such a library runs without Python
            for line in fuse(graph):
                _logger.debug(line)

    def uuid(self) -> Any:
        """None keeps graphs out of the cache, as the former pass would have."""
        former = getattr(self.former, "uuid", lambda: None)() if self.former else "none"
        return former and (former, self.is_on and fingerprint())

    def __deepcopy__(self, _memo: Any) -> "FusionPass":
        return self


class _Watcher:
    """An import hook that lets the other finders find a module, and calls back once it has loaded."""

    def __init__(self, name: str, loaded: Callable[[], None]) -> None:
        self._name, self._loaded = name, loaded

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_tell(module: Any) -> None:
                load(module)
                if self in sys.meta_path:
                    self.stop()
                    self._loaded()

            spec.loader.exec_module = load_and_tell  # type: ignore[method-assign]
        return spec

    def stop(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)


def is_needed() -> bool:
    """Any pass changes Inductor's cache keys, so one that can fuse nothing would only cost recompiling."""
    families = (make_problem(64, 256, 128, epilogue=name).family for name in ("swiglu", "residual_norm"))
    return not FusionPass.is_on and any(map(dispatch.chooser.may_run, families))


def install() -> Callable[[], None]:
    """Returns what removes the pass."""
    undo = ExitStack()
    FusionPass.is_on = True
    undo.callback(setattr, FusionPass, "is_on", False)

    def add() -> None:
        undo.callback(torch_private.add_inductor_pass(FusionPass))

    if torch_private.INDUCTOR_CONFIG in sys.modules:
        add()
    else:
        sys.meta_path.insert(0, watcher := _Watcher(torch_private.INDUCTOR_CONFIG, add))
        undo.callback(watcher.stop)
    return undo.close
