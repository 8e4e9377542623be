"""The examples of metric learning run."""

import io
import runpy
import sys
import zipfile

import numpy as np
from pages import ROOT
from PIL import Image


def test_hard_negatives():
    assert runpy.run_path(ROOT / "examples/hard_negatives.py")["result"].accuracy > 0.95


def character(number):
    """The same blots at every call."""
    paper, file = np.random.default_rng(number).random((7, 7)) > 0.4, io.BytesIO()
    Image.fromarray(np.kron(paper, np.ones((3, 3), bool))).save(file, "png")
    return file.getvalue()


def test_omniglot_scores_unseen_alphabets_and_the_runs(tmp_path, monkeypatch, capsys):
    for name, alphabets in (("small1", "A"), ("small2", "AB")):
        with zipfile.ZipFile(tmp_path / f"images_background_{name}.zip", "w") as archive:
            for alphabet in alphabets:
                for i in range(40):
                    path = f"{name}/{alphabet}/{i // 20}/{i}.png"
                    archive.writestr(path, character(ord(alphabet) * 2 + i // 20))
    with zipfile.ZipFile(tmp_path / "all_runs.zip", "w") as archive:
        for i in range(2):
            archive.writestr(f"item{i}.png", character(i))
            archive.writestr(f"class{i}.png", character(1 - i))
        for run in range(1, 21):
            right = int(run > 5)  # the first five runs' keys are wrong
            key = f"item0.png class{right}.png\nitem1.png class{1 - right}.png\n"
            archive.writestr(f"run{run:02}/class_labels.txt", key)
    main = runpy.run_path(ROOT / "examples/omniglot.py")["main"]
    monkeypatch.setattr(sys, "argv", ["omniglot.py", str(tmp_path), "--epochs", "1"])
    main()
    printed = capsys.readouterr().out
    assert "errors on B: 0.0%" in printed and "official runs: 25.00%" in printed
