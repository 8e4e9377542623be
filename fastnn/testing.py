"""Checks of your own nets and costs against finite differences."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn._arrays import arrays_in, as_batch, as_numbers, count, each
from fastnn._builtin import check_contract
from fastnn._options import fraction
from fastnn._program import nets_in
from fastnn._scope import Keys, scope
from fastnn._seeding import generator
from fastnn._steps import Foreign, Place
from fastnn._types import AnyArray, Grads, Seed

__all__ = ["check_cost", "check_net"]

PROBES = 8  # elements tried in each array, besides the one with the largest gradient
STEPS = (1e-2, 1e-3, 1e-4)  # large beats float32's rounding; small stays clear of kinks
ROUNDING = 1e-6  # as a share of a net's largest gradient


def check_net(net: Any, x: Any = None, *, tolerance: float = 0.02, seed: Seed = 0) -> None:
    """Raises AssertionError if `backprop` disagrees with finite differences of `forward`.

    It works on a copy, with `x` or four random samples. Weights are found through `state` and
    `load_state`, or else among a net's attributes, by their gradient's name or shape.
    `tolerance` is a share of the largest element of each gradient.
    """
    check_contract(net, "net")
    tolerance = fraction("tolerance", tolerance)
    net, rng = copy.deepcopy(net), generator(seed)
    step = Foreign(net, Place())
    if x is None:
        x = each(lambda shape: rng.standard_normal((4, *shape)), step.insize)
    x = each(np.array, as_batch(x, step.insize, "x"))
    if not count(x):
        raise ValueError("x has no samples")
    err = each(lambda shape: rng.standard_normal((count(x), *shape), np.float32), step.outsize)

    def run() -> tuple[Any, Any]:
        with scope(keys=Keys(0)):  # the same dropout every time
            return step.forward(each(np.array, x), True)

    def terms() -> AnyArray:
        pairs = zip(arrays_in(run()[0]), arrays_in(err), strict=True)
        return np.concatenate([np.multiply(y, e, dtype=float).ravel() for y, e in pairs])

    before, grads = terms(), Grads()
    in_err = each(np.array, step.backprop(run()[1], each(np.array, err), grads, True))
    grads = copy.deepcopy(grads)
    if not np.allclose(before, terms(), rtol=1e-6, equal_nan=True):
        raise AssertionError(
            f"{step.name}'s output changed between two passes: forward must repeat itself, "
            "and only gradientupdate may change the net"
        )
    for inputs, gradient in zip(arrays_in(x), arrays_in(in_err), strict=True):
        _compare(f"{step.name}'s in_err", gradient, inputs, terms, tolerance, rng)
    grads = {name: grads[name] for name in grads if not name.endswith("statistics")}
    # Where terms cancel, as for a bias below a distance, a gradient is all rounding error.
    floor = ROUNDING * max((np.abs(grad).max(initial=0) for grad in grads.values()), default=0)
    for name, gradient in grads.items():
        weights, apply = _find_weights(net, name, gradient)
        what = f"{step.name}'s gradient {name!r}"
        _compare(what, gradient, weights, _after(apply, terms), tolerance, rng, floor)
        apply()


def check_cost(cost: Any, out: Any, y: Any, *, tolerance: float = 0.02, seed: Seed = 0) -> None:
    """Raises AssertionError if, at `out` and `y`, `compute` is not the mean of `compute_each` or
    `gradient` disagrees with its finite differences."""
    if isinstance(cost, type) or not hasattr(cost, "compute_each"):
        raise TypeError(f"cost must be an ErrorCost; got {cost!r}")
    name, out = type(cost).__name__, as_numbers(out, "out").astype(float)
    tolerance = fraction("tolerance", tolerance)
    costs = np.asarray(cost.compute_each(out.copy(), y))
    if costs.shape != out.shape[:1]:
        raise AssertionError(f"{name}.compute_each gave shape {costs.shape}, not {out.shape[:1]}")
    if not np.isclose(cost.compute(out.copy(), y), costs.mean(), rtol=1e-4):
        raise AssertionError(f"{name}.compute is not the mean of compute_each")

    def terms() -> AnyArray:
        return np.asarray(cost.compute_each(out.copy(), y) / np.float64(len(out)))

    gradient = np.array(cost.gradient(out.copy(), y))
    floor = 0 if gradient.any() else ROUNDING  # at a minimum, a difference is all rounding error
    _compare(f"{name}.gradient", gradient, out, terms, tolerance, generator(seed), floor)


def _after(first: Callable[[], None], second: Callable[[], AnyArray]) -> Callable[[], AnyArray]:
    def both() -> AnyArray:
        first()
        return second()

    return both


def _find_weights(net: Any, key: str, gradient: AnyArray) -> tuple[AnyArray, Callable[[], None]]:
    """The array that a gradient is by, and what makes a change to it take effect."""
    *_, (prefix, owner) = (entry for entry in nets_in(net) if key.startswith(entry[0]))
    name = key[len(prefix) :]
    if hasattr(owner, "load_state") and name in (state := copy.deepcopy(owner.state())):
        return state[name], lambda: owner.load_state(copy.deepcopy(state))
    arrays = {key: value for key, value in vars(owner).items() if isinstance(value, np.ndarray)}
    alike = [array for array in arrays.values() if array.shape == gradient.shape]
    if name not in arrays and len(alike) != 1:
        raise AssertionError(
            f"{type(owner).__name__} has no weights to go with its gradient {name!r} of shape "
            f"{gradient.shape}: give it state and load_state, or an attribute of that name"
        )
    return arrays[name] if name in arrays else alike[0], lambda: None


def _compare(
    what: str,
    gradient: AnyArray,
    values: AnyArray,
    terms: Callable[[], AnyArray],
    tolerance: float,
    rng: np.random.Generator,
    floor: float = 0,
) -> None:
    """`gradient` claims to be that of `terms().sum()` by `values`, which it reads."""
    if gradient.shape != values.shape:
        raise AssertionError(f"{what} has shape {gradient.shape}, not {values.shape}")
    if not np.isfinite(gradient).all():
        raise AssertionError(f"{what} is not finite")
    allowed = max(tolerance * np.abs(gradient).max(), floor)
    probes = [np.abs(gradient).argmax(), *rng.permutation(values.size)[:PROBES]]
    for index in (np.unravel_index(probe, values.shape) for probe in probes):
        estimates = []
        for step in STEPS:
            if (result := _slope(values, index, terms, step)) is not None:
                slope, noise = result
                if abs(slope - gradient[index]) <= allowed + noise:
                    break
                estimates.append(slope)
        else:
            raise AssertionError(
                f"{what} is {gradient[index]:.6g} at {tuple(map(int, index))}, but finite "
                f"differences give {', '.join(f'{slope:.6g}' for slope in estimates) or 'nothing'}"
            )


def _slope(
    values: AnyArray, index: tuple[Any, ...], terms: Callable[[], AnyArray], step: float
) -> tuple[float, float] | None:
    """A central difference and its rounding error, or None if the step leaves the domain."""
    centre = values[index].copy()
    try:
        values[index] = centre + step
        high, above = values[index].copy(), terms()
        values[index] = centre - step
        low, below = values[index].copy(), terms()
    except ValueError:
        return None
    finally:
        values[index] = centre
    rounding = 4 * np.finfo(np.float32).eps * np.linalg.norm(above[above != below])
    return float((above - below).sum() / (high - low)), float(rounding / (high - low))
