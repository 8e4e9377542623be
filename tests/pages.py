"""Runs the Python blocks of a documentation page, in order and in one namespace."""

import re
import sys
import types
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
NEEDS = {"torch", "tensorflow", "data", "mpi"}


def blocks(page):
    """Each block, compiled with the page's own line numbers, and what its first line needs."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        first_line = re.match(r"# needs: (.*)", block[1])
        needs = set(first_line[1].replace(",", " ").split()) if first_line else set()
        assert needs <= NEEDS, f"{page.name} has a block that needs {needs - NEEDS}"
        yield compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), needs


def run_page(page, available, folder, monkeypatch):
    module = types.ModuleType("page")  # in sys.modules, so that its classes can be pickled
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(folder)
    for code, needs in blocks(page):
        if needs <= available:
            exec(code, vars(module))
