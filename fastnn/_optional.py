"""Packages that only some features need."""

import importlib
from typing import Any


def optional(module: str, package: str, purpose: str) -> Any:
    """Imports `module`, or says which package to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the package {package}: pip install {package}"
        ) from error
