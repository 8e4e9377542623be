"""Follows docs/contributing.md: adds its files to a copy of the checkout, builds, and tests."""

import re
import shutil

from pages import ROOT
from processes import python

import fastnn as nn


def test_adding_a_layer_and_its_kernel(tmp_path, monkeypatch):
    # With their times, so that only the new kernel is built.
    for pattern in ("fastnn", "licenses", "tests", "build/cython", "build/lib.*"):
        for folder in ROOT.glob(pattern):
            shutil.copytree(folder, tmp_path / folder.relative_to(ROOT))
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy2(ROOT / name, tmp_path)
    page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    for name, code in re.findall(r"^```(?:cython|py)\n# (\S+)\n(.*?)^```", page, re.M | re.S):
        (tmp_path / name).write_text(code, encoding="utf-8")

    monkeypatch.chdir(tmp_path)
    python("setup.py", "-q", "build_ext", "--inplace", FASTNN_TARGETS=nn.cpu_target())
    python("-m", "pytest", "-q", "tests/test_kernels_leaky.py", FASTNN_GUARD_MEMORY="1")
