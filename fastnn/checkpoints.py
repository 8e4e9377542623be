"""Where and how often `train` saves a run."""

import os
from dataclasses import KW_ONLY, dataclass

from fastnn._files import FilePath
from fastnn._options import positive, whole

__all__ = ["Checkpoint"]


@dataclass(frozen=True)
class Checkpoint:
    """For `train(checkpoint=...)`, where a path alone gets these defaults.

    A run is saved whenever one of the intervals is up; None turns an interval off. It is also saved
    at its end, and on SIGTERM, SIGUSR1 or Ctrl-C.
    """

    path: FilePath
    _: KW_ONLY
    every_epochs: int | None = 1
    every_steps: int | None = None
    every_seconds: float | None = 600

    def __post_init__(self) -> None:
        if not isinstance(self.path, (str, os.PathLike)) or not os.fspath(self.path):
            raise TypeError(f"checkpoint must be a file's path or a Checkpoint; got {self.path!r}")
        path = os.path.expanduser(self.path)
        if path.endswith(os.sep) or os.path.isdir(path):
            example = os.path.join(self.path, "run.safetensors")
            raise ValueError(f"checkpoint must name a file, such as {example}; got a folder")
        checks = {"every_epochs": whole, "every_steps": whole, "every_seconds": positive}
        for name, check in checks.items():
            if (value := getattr(self, name)) is not None:
                vars(self)[name] = check(name, value)
