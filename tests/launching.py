"""Runs Python under mpiexec, on this machine."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs MPI")


def mpiexec(ranks, *arguments):
    """Each rank has one thread."""
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, arguments)]
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
