"""The build cache: libraries and cubins named by their contents, and one small entry per kernel.

Files appear by atomic rename and hold no absolute paths, so that processes can fill one cache together,
and a cache that was filled without a GPU can be copied to a machine that has one.
"""

import atexit
import hashlib
import json
import os
import platform
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from threading import Lock

from .base import Source

_FORMAT = "v1"


@dataclass(frozen=True)
class Build:
    """What came of compiling one kernel. A failure has only `error`."""

    library: str = ""
    symbol: str = ""
    registers: int = 0
    spill_bytes: int = 0
    smem_bytes: int = 0
    error: str = ""


def source_hash(source: Source) -> str:
    return _digest(json.dumps([source.text, source.compiler.flags, source.flags]).encode())


def toolchain(source: Source) -> str:
    return ", ".join(filter(None, (source.compiler.version(), source.header_version)))


def cache_key(source: Source) -> str:
    """The key of a kernel, from the translation unit that holds it alone."""
    return _digest(f"{source_hash(source)} {toolchain(source)} {platform.machine()}".encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class BuildCache:
    def __init__(self, root: Path | None = None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "gemmpick"
        self.root = Path(root or os.environ.get("GEMMPICK_CACHE", default)).absolute()
        self._folders = [self.root / _FORMAT]  # new entries go into the last
        self._intact: dict[str, Path] = {}
        self._lock = Lock()

    def library(self, build: Build) -> Path:
        return self._intact.get(build.library) or self._folders[-1] / build.library

    def get(self, key: str) -> Build | None:
        """The kernel's entry, or None if it is missing or damaged and so must be built."""
        return next(filter(None, (self._read(folder, key) for folder in self._folders)), None)

    def _read(self, folder: Path, key: str) -> Build | None:
        try:
            entry = json.loads((folder / f"{key}.json").read_bytes())
            build = Build(**entry["build"])
            if entry["checksum"] != self._checksum(key, build):
                return None
            if not build.error and build.library not in self._intact:
                if build.library != self._library_name(folder / build.library):
                    return None
                self._intact[build.library] = folder / build.library
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            return None
        return build

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """A folder from which a rename into the cache is atomic."""
        with self._lock:
            folder = self._folders[-1]
            if not os.access(next(path for path in (folder, *folder.parents) if path.exists()), os.W_OK):
                # What a read-only cache lacks is kept only as long as the process lives.
                self._folders.append(folder := Path(tempfile.mkdtemp(prefix="gemmpick-cache-")))
                atexit.register(shutil.rmtree, folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="tmp-", dir=folder, ignore_cleanup_errors=True)

    def put_library(self, built: Path) -> str:
        name = self._library_name(built)
        built.replace(self._folders[-1] / name)
        return name

    def put(self, key: str, build: Build) -> None:
        with self.scratch() as folder:
            draft = Path(folder) / "entry"
            draft.write_text(json.dumps({"build": asdict(build), "checksum": self._checksum(key, build)}))
            draft.replace(self._folders[-1] / f"{key}.json")

    @staticmethod
    def _checksum(key: str, build: Build) -> str:
        return _digest(json.dumps([key, asdict(build)]).encode())

    @staticmethod
    def _library_name(path: Path) -> str:
        return f"{_digest(path.read_bytes())}{path.suffix}"
