"""The kinds of unit in a Boltzmann machine, and the values that each can take."""

import numpy as np

from fastnn._kernels.gibbs import Kind
from fastnn._types import Array

VISIBLE, HIDDEN = False, True  # a `Machine`'s layers
KINDS = {"binary": Kind.BINARY, "gaussian": Kind.GAUSSIAN, "rectified": Kind.RECTIFIED}
SLACK = 1e-5  # scaling to 0..1 may overshoot by rounding
LARGEST = float(np.finfo(np.float32).max)
BOUNDS = {
    Kind.BINARY: (-SLACK, 1 + SLACK),
    Kind.GAUSSIAN: (-LARGEST, LARGEST),
    Kind.RECTIFIED: (-SLACK, LARGEST),
}


def check_values(x: Array, kind: Kind, name: str = "x") -> None:
    """Refuses data that visible units of this kind cannot hold."""
    if not x.size:
        return
    (least, most), low, high = BOUNDS[kind], x.min(), x.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        raise ValueError(f"{name} must be finite in float32; it holds NaN or infinity")
    if low < np.float32(least) or high > np.float32(most):
        wanted = "from 0 to 1" if kind == Kind.BINARY else "of at least 0"
        raise ValueError(
            f"{kind.name.lower()} visible units take values {wanted}, but {name} has values from "
            f"{low:.4g} to {high:.4g}. Scale it to 0..1 (divide pixels by 255), or standardise it "
            "and use GaussianRBM"
        )
