"""The choice of instruction set, and the kernel tests on each one that this process did not get."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from processes import python

import fastnn as nn
from fastnn._target import available_targets

SHOW_TARGET = "import fastnn; print(fastnn.cpu_target())"


@pytest.mark.parametrize("target", sorted(set(available_targets()) - {nn.cpu_target()}))
def test_kernels_on_another_target(target):
    assert python("-c", SHOW_TARGET, FASTNN_CPU=target).strip() == target
    files = sorted(Path(__file__).parent.glob("test_kernels*.py"))
    python("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *files, FASTNN_CPU=target)


@pytest.mark.parametrize("ceiling", [None, " AVX512 "])
def test_the_best_target_is_chosen(ceiling):
    assert python("-c", SHOW_TARGET, FASTNN_CPU=ceiling).strip() == available_targets()[0]


def test_an_unknown_target_is_refused():
    error = python("-c", SHOW_TARGET, succeeds=False, FASTNN_CPU="sse9")
    assert "FASTNN_CPU must be one of" in error and "'sse9'" in error


def test_a_source_folder_that_is_not_built_says_so(tmp_path, monkeypatch):
    unbuilt = shutil.ignore_patterns("*.so", "_targets")
    shutil.copytree(Path(nn.__file__).parent, tmp_path / "fastnn", ignore=unbuilt)
    monkeypatch.chdir(tmp_path)
    # -S keeps an editable installation from supplying the missing module.
    packages = str(Path(np.__file__).parent.parent)
    error = python("-S", "-c", SHOW_TARGET, succeeds=False, PYTHONPATH=packages)
    assert "Start Python in another folder" in error
