"""Chooses the instruction set, and puts its compiled modules on the import path."""

import os
import sys
from pathlib import Path

try:
    from fastnn._cpu import supported_targets
except ModuleNotFoundError as error:
    raise ImportError(
        f"{Path(__file__).parent} is fastnn's source, not built for this Python. Start Python in "
        "another folder to use an installed fastnn, or run `make build`."
    ) from error

_BUILDS = Path(__file__).parent / "_targets"
_RANKS = {"avx512": 2, "avx2": 1, "neon": 1, "baseline": 0}


def available_targets() -> list[str]:
    """The targets that are built and that this processor can run, best first."""
    return [name for name in supported_targets() if (_BUILDS / name).is_dir()]


def _choose() -> str:
    available = available_targets()
    if not available:
        raise ImportError("fastnn has no kernels built for this processor: run `make build`")
    ceiling = os.environ.get("FASTNN_CPU", "").strip().lower() or available[0]
    if ceiling not in _RANKS:
        raise ValueError(f"FASTNN_CPU must be one of {', '.join(_RANKS)}; got {ceiling!r}")
    return next((name for name in available if _RANKS[name] <= _RANKS[ceiling]), available[-1])


_TARGET = _choose()


def cpu_target() -> str:
    """The instruction set in use: "avx512", "avx2", "neon" or "baseline".

    It is the best that the processor has, unless the variable `FASTNN_CPU` names a lower one.
    """
    return _TARGET


def add_compiled_modules(package: str) -> None:
    """Lets `package` import its modules from the target's folder, which mirrors the package."""
    folder = _BUILDS.joinpath(_TARGET, *package.split(".")[1:])
    sys.modules[package].__path__.append(str(folder))


add_compiled_modules("fastnn")
