"""Optional packages are imported on use, and the error names one that is missing."""

import pytest
from processes import python

OPTIONAL = {"PIL", "h5py", "matplotlib", "mpi4py", "onnx", "scipy", "sklearn"}
USES = {
    "pillow": "os.mkdir('a'); open('a/1.png', 'w').write('x'); nn.data.ImageFolder('.', 4)[0]",
    "h5py": "open('a.h5', 'w').write('x'); nn.interop.load_keras_xception('a.h5')",
    "matplotlib": "nn.plot.training_curves({'loss': [1.0]})",
    "mpi4py": "nn.RBM(1, 1, nn.ContrastiveDivergence()).pretrain([[1]], comm=object())",
    "onnx": "nn.interop.export_onnx(nn.ReLU(insize=1), 'a.onnx')",
    "scikit-learn": "nn.sklearn",
}


def test_importing_fastnn_loads_no_optional_package():
    loaded = python("-c", "import sys, fastnn; print(*sys.modules)").split()
    assert "numpy" in loaded and not OPTIONAL & set(loaded)


@pytest.mark.parametrize("package", USES)
def test_a_missing_package_is_named(package, tmp_path):
    script = f"""
import os, sys
sys.modules.update(dict.fromkeys({OPTIONAL}))
import fastnn as nn
os.chdir({str(tmp_path)!r})
{USES[package]}
"""
    message = python("-c", script, succeeds=False).splitlines()[-1]
    assert message.startswith("ImportError") and message.endswith(f"pip install {package}")
