"""What an identical start has already found out, so that this one need not."""

import contextlib
import hashlib
import json
import logging
import os
import platform
import sys
import uuid
from importlib import import_module
from pathlib import Path

import torch

import tailrace_kernels
import tailrace_workers
from tailrace_kernels.backend import Backend

logger = logging.getLogger(__name__)

_VERSION = 1
_LIBRARIES = {"cpu": ("numba", "llvmlite"), "triton": ("triton",)}
_VARIABLES = ("CUBLAS", "CUDA_", "NUMBA_", "NVIDIA_TF32", "PYTORCH_", "TORCH_", "TRITON_")
_PROCESSOR_FIELDS = ("model name", "microcode", "flags", "CPU part", "Features")


def _digest_files(pattern: str) -> str:
    digest = hashlib.sha256()
    for package in (tailrace_kernels, tailrace_workers):
        for path in sorted(Path(package.__path__[0]).rglob(pattern)):
            with contextlib.suppress(OSError):  # Such as an editor's dangling lock file.
                digest.update(path.read_bytes())
    return digest.hexdigest()


_SOURCES = _digest_files("*.py")  # At import: they may change under a process that stands by.


class StartRecord:
    """Integers by name, in one file for each key. A file that cannot be used only costs time."""

    def __init__(self, backend: Backend, *settings: object) -> None:
        """The key is the software, the hardware, and the `repr` of `settings`."""
        self._key = _digest(_VERSION, _software(backend.name), _hardware(backend.device), settings)
        self._path: Path | None = None
        self._facts: dict[str, int] = {}
        # A RuntimeError: this user has no home, or the JSON is nested too deeply.
        with contextlib.suppress(OSError, RuntimeError, ValueError, LookupError, TypeError):
            self._path = _cache_folder() / "starts" / f"{self._key}.json"
            stored = json.loads(self._path.read_bytes())
            if stored["checksum"] == _digest(self._key, stored["facts"]):
                self._facts = stored["facts"]

    def get(self, name: str) -> int | None:
        return self._facts.get(name)

    def take(self, name: str) -> int | None:
        """Also removes it from the file."""
        value = self._facts.pop(name, None)
        if value is not None:
            self._write()
        return value

    def add(self, **facts: int) -> None:
        if not facts.items() <= self._facts.items():
            self._facts |= facts
            self._write()

    def _write(self) -> None:
        if self._path is None:
            return
        stored = {"facts": self._facts, "checksum": _digest(self._key, self._facts)}
        draft = self._path.with_suffix(f".{uuid.uuid4().hex}")  # Other ranks may write too.
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(stored))
            draft.replace(self._path)
        except OSError as error:
            logger.info("The next start will repeat its checks: %s. See TAILRACE_CACHE_DIR.", error)
            self._path = None
            with contextlib.suppress(OSError):
                draft.unlink()


def _cache_folder() -> Path:
    if chosen := os.environ.get("TAILRACE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tailrace")


def _software(backend_name: str) -> object:
    libraries = ("torch", "numpy", *_LIBRARIES.get(backend_name, ()))
    versions = [import_module(name).__version__ for name in libraries]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    tables = _digest_files("*.json")  # Of tilings. A backend reads them only when it is made.
    return backend_name, _SOURCES, tables, sys.version, versions, torch.version.cuda, variables


def _hardware(device: torch.device) -> object:
    if device.type == "cuda":
        # The card itself, and not only its model: one of several may be faulty.
        card = torch.cuda.get_device_properties(device)
        driver = _read("/proc/driver/nvidia/version")
        return card.name, str(card.uuid), card.total_memory, card.multi_processor_count, driver
    lines = _read("/proc/cpuinfo").splitlines()
    return platform.machine(), sorted({s for s in lines if s.startswith(_PROCESSOR_FIELDS)})


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
