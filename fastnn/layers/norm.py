"""Batch normalisation."""

from functools import cached_property
from typing import Any

import numpy as np

from fastnn._fusion import Normalize, Part
from fastnn._kernels import norm
from fastnn._kernels.forward import moments_of
from fastnn._kernels.update import Sweep
from fastnn._options import Checked, fraction, positive
from fastnn._ranks import Ranks
from fastnn._scope import current_scope
from fastnn._steps import Place
from fastnn._types import AnyArray, Array, Doubles, Grads, Shape, Size
from fastnn.layers.base import Layer, filled, one_array
from fastnn.optim import Optimizer

SETTLED = 2.0**24  # a count past which nothing is debiased, and at which float32 stops counting
# A batch's moments travel in `grads`, where only their ratios matter. At this scale, clipping by
# value leaves them alone and a norm does not see them.
STATISTICS_SCALE = 2.0**-100


class BatchNorm(Layer):
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, for each channel (the last axis).

    Training uses the batch's mean and biased variance, and inference their running averages, which
    keep `momentum` of their value at each step and are debiased by `count`. The batch's figures
    reach `gradientupdate` as `grads["statistics"]`, which can be summed, scaled and clipped along
    with the gradients.
    """

    momentum = Checked(fraction)
    _derived = ("_running_moments", "_running_affine")

    def __init__(
        self,
        momentum: float = 0.9,
        epsilon: float = 1e-3,
        *,
        insize: Any = None,
        optimizer: Optimizer | None = None,
        lr_scale: float = 1.0,
    ) -> None:
        self.momentum, self.epsilon = momentum, epsilon
        super().__init__(insize=insize, optimizer=optimizer, lr_scale=lr_scale)

    @property
    def epsilon(self) -> float:
        """What is added to the variance before its square root is taken."""
        return float(vars(self)["epsilon"])

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        vars(self)["epsilon"] = positive("epsilon", value)
        self._state_changed()

    def _outsize_for(self, insize: Size) -> Size:
        return one_array(insize)

    def _initial_state(self, insize: Shape) -> dict[str, Array]:
        starts = {"gamma": 1, "beta": 0, "mean": 0, "variance": 1}
        state = {name: filled(insize[-1:], value) for name, value in starts.items()}
        return state | {"count": filled((), 0)}

    def _trained_names(self) -> list[str]:
        return ["gamma", "beta"]

    def _gradient_shapes(self) -> dict[str, Shape]:
        return super()._gradient_shapes() | {"statistics": (3, self._in_shape[-1])}

    def _flops(self) -> int:
        return 2 * super()._flops()

    def _parts(self, place: Place) -> list[Part]:
        return [Normalize(self, place)]

    def _load(self, arrays: dict[str, AnyArray]) -> None:
        if "mean" in arrays or "variance" in arrays:
            arrays = {"count": np.array(SETTLED), **arrays}
        super()._load(arrays)

    @cached_property
    def _running_moments(self) -> Doubles:
        mean = self._state["mean"].astype(float)
        return np.stack([np.ones_like(mean), mean, self._state["variance"] + mean**2])

    @cached_property
    def _running_affine(self) -> Array:
        return self._affine(self._running_moments)

    def _affine(self, moments: Doubles) -> Array:
        state = self._state
        return norm.normalizing_affine(moments, state["gamma"], state["beta"], self.epsilon)

    def _normalize(self, x: Array, moments: Doubles | None, frozen: bool) -> tuple[Doubles, Array]:
        """The moments to use on `x`, whose own may be known already, and their affine."""
        if frozen:
            return self._running_moments, self._running_affine
        if moments is None:
            moments = moments_of(x, x.shape[-1])
        if ranks := _synchronised():
            ranks.add_up(moments)
        return moments, self._affine(moments)

    def _backward(
        self, moments: Doubles, affine: Array, sums: Array, grads: Grads | None, prefix: str
    ) -> Array:
        """Adds to `grads`, which is None if frozen, and gives the input gradient's affine."""
        gamma, beta, result = norm.gradients(moments, affine, sums, self.epsilon, grads is None)
        if grads is not None:
            if ranks := _synchronised():  # gamma and beta stay this rank's terms, as all grads do
                ranks.add_up(sums)
                result = norm.gradients(moments, affine, sums, self.epsilon, False)[2]
            grads[prefix + "gamma"], grads[prefix + "beta"] = gamma, beta
            grads[prefix + "statistics"] = moments * STATISTICS_SCALE
        return result

    def _update(self, grads: Grads, rule: Optimizer, rate: float, scale: float) -> list[Sweep]:
        moments, state = grads.pop("statistics", None), self._state
        if moments is not None and moments[0, 0] != 0:
            state["count"][()] = count = max(float(state["count"]), 0) + 1
            weight = (1 - self.momentum) / (1 - self.momentum**count)
            norm.follow_moments(moments, weight, state["mean"], state["variance"])
        return super()._update(grads, rule, rate, scale)


def _synchronised() -> Ranks | None:
    """The ranks over whose shares of the batch the statistics are taken."""
    share = current_scope().share
    return share.ranks if share is not None and share.sync_batch_norm else None
