"""Runs Python in a process of its own."""

import os
import subprocess
import sys


def python(*arguments, succeeds=True, **variables):
    """All that it prints. A variable that is None is removed from its environment."""
    environment = {name: v for name, v in (os.environ | variables).items() if v is not None}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout if succeeds else result.stderr
