"""Builds of fastnn other than the one in place, and environments that hold them."""

import os
import subprocess
import sys
from pathlib import Path

from pages import ROOT

KERNEL_TESTS = sorted(ROOT.glob("tests/test_kernels*.py"))
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]


def attempt(*command, cwd, **variables):
    """The finished process. It cannot see the checkout's package unless `cwd` is the checkout."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=inherited | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(*command, cwd, **variables):
    """All that it prints."""
    process = attempt(*command, cwd=cwd, **variables)
    print(process.stdout)
    assert process.returncode == 0
    return process.stdout


def build(name, **variables):
    """A folder under build/ that holds the whole package. A second call rebuilds what changed."""
    folder = ROOT / "build" / name
    folders = ["--build-lib", folder / "lib", "--build-temp", folder / "objects"]
    run(sys.executable, "setup.py", "-q", "build", *folders, cwd=ROOT, **variables)
    return folder / "lib"


def distribution(pattern):
    found = list(ROOT.glob(f"dist/{pattern}"))
    assert len(found) == 1, f"expected one dist/{pattern}: run `make wheel`"
    return found[0]


class Environment:
    """A virtual environment that starts empty."""

    def __init__(self, folder, python=sys.executable):
        self.folder, self.python = folder, Path(folder, "venv/bin/python")
        run(python, "-m", "venv", "--without-pip", "venv", cwd=folder)

    def install(self, *arguments, **variables):
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        run(*pip, "install", "-q", "--no-compile", *arguments, cwd=self.folder, **variables)
        return self

    def run(self, *arguments, **variables):
        return run(self.python, *arguments, cwd=self.folder, **variables)
