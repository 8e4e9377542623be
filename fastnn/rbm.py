"""Restricted Boltzmann machines. A `MultiLayerNet` of them is a deep belief net."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fastnn import _energy
from fastnn._arrays import as_floats, check_samples
from fastnn._kernels.gibbs import Kind, Machine, Model
from fastnn._kernels.panels import from_panels, to_panels
from fastnn._options import Checked, choice, flag, whole
from fastnn._ranks import Ranks
from fastnn._samples import as_samples, check_sample_size
from fastnn._seeding import generator, new_key
from fastnn._types import AnyArray, Array, Seed, Shape
from fastnn._units import HIDDEN, KINDS, VISIBLE, check_values
from fastnn.contrastive import ContrastiveDivergence, Run
from fastnn.layers.base import filled
from fastnn.models import Perceptron
from fastnn.optim import Optimizer
from fastnn.training import NotFiniteError

HIDDEN_ACTIVATIONS = {"binary": "sigmoid", "rectified": "relu"}
ROWS_AT_ONCE = 512


def _as_pretraining(name: str, value: object) -> ContrastiveDivergence | None:
    if value is None or isinstance(value, ContrastiveDivergence):
        return value
    raise TypeError(f"{name} must be a ContrastiveDivergence(...); got {value!r}")


class RBM(Perceptron):
    """A layer of visible units and one of hidden units, which `pretrain` fits to unlabelled data.

    As a net it is a `Perceptron` that gives the hidden units' means. Its state is `weight`
    (visible, hidden), `visible_bias` and `hidden_bias`.

    Args:
        pretraining: By default, `ContrastiveDivergence()`.
        dropout: On the input, under `train`; `pretraining` has dropout of its own.
        visible: "binary" for data in 0..1, "gaussian" for standardised data, or "rectified" for
            scaled data that is not negative.
        hidden: "binary" (a sigmoid) or "rectified" (a ReLU).
    """

    pretraining = Checked(_as_pretraining)
    _bias_name = "hidden_bias"
    _derived = (*Perceptron._derived, "_model", "_default_log_partition")

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        pretraining: ContrastiveDivergence | None = None,
        dropout: float = 0,
        optimizer: Optimizer | None = None,
        *,
        visible: str = "binary",
        hidden: str = "binary",
        l2: float = 0.0,
        lr_scale: float = 1.0,
    ) -> None:
        self.n_visible, self.n_hidden = whole("n_visible", n_visible), whole("n_hidden", n_hidden)
        self.visible = choice("visible", visible, KINDS)
        self.hidden = choice("hidden", hidden, HIDDEN_ACTIVATIONS)
        self.pretraining = pretraining
        activation = HIDDEN_ACTIVATIONS[hidden]
        super().__init__(
            n_visible, n_hidden, activation, dropout, optimizer, l2=l2, lr_scale=lr_scale
        )

    # As a dense layer, whose bias is the hidden one.

    def _initial_state(self, insize: Shape) -> dict[str, Array]:
        return {
            "weight": super()._initial_state(insize)["weight"],
            "visible_bias": filled((self.n_visible,), 0),
            "hidden_bias": filled((self.n_hidden,), 0),
        }

    def _trained_names(self) -> list[str]:
        return ["weight", "hidden_bias"]

    # As a generative model.

    def _new_model(self) -> Model:
        state, kinds = self._state, (KINDS[self.visible], KINDS[self.hidden])
        return Model(
            to_panels(state["weight"]), state["visible_bias"], state["hidden_bias"], *kinds
        )

    _model = cached_property(_new_model)

    def pretrain(
        self, x: Any, progress: bool = True, seed: Seed = None, comm: Any = None
    ) -> list[float]:
        """Runs `pretraining` on `x` (N, n_visible), and returns each epoch's reconstruction error:
        the mean over the samples of the squared distance from their first reconstruction.

        With an MPI communicator as `comm`, each rank takes its share of every batch, starting from
        the weights and the seed of rank 0. All must pass the same `x`.

        Bad data or a diverging run leaves the weights as they were. Ctrl-C keeps what was learnt.
        """
        ranks, options = Ranks(comm), self.pretraining or ContrastiveDivergence()
        with ranks.failing_together():
            progress, samples = flag("progress", progress), as_samples(x, self._in_shape, "x")
            if not len(samples):
                raise ValueError("x has no samples")
            check_sample_size(samples, self._in_shape, "x")
            key = new_key(seed)
        comparable = replace(options, lr=None) if callable(options.lr) else options
        plan = (len(samples), self.n_visible, self.n_hidden, self.visible, self.hidden, comparable)
        ranks.require_same("number of samples, units and options", plan)
        ranks.copy_state_from_first(self)
        key = ranks.from_first(key)
        with ranks.failing_together():
            run = Run(self._new_model(), options, samples, key, ranks)
        try:
            errors = run.epochs(f"RBM {self.n_visible}x{self.n_hidden}", progress)
        except KeyboardInterrupt:
            self._keep(run)
            raise
        self._keep(run)
        return errors

    def _keep(self, run: Run) -> None:
        panels, visible_bias, hidden_bias, *_ = run.result()
        weight = from_panels(panels, (self.n_visible, self.n_hidden))
        self._load({"weight": weight, "visible_bias": visible_bias, "hidden_bias": hidden_bias})

    def _for_each(
        self,
        x: Any,
        name: str,
        units: int,
        outsize: Shape,
        function: Callable[[Machine, Array], AnyArray],
    ) -> Array:
        """Applies `function` to pieces of a batch, or to one sample, and answers in kind."""
        batch, alone = check_samples(x, (units,), name, allow_one=True)
        machine = Machine(self._model, min(len(batch), ROWS_AT_ONCE))
        out = np.empty((len(batch), *outsize), np.float32)
        for start in range(0, len(batch), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            out[rows] = function(machine, as_floats(batch[rows], name))
        return out[0] if alone else out

    def decode(self, h: Any) -> Array:
        """The visible units' means, given the hidden units' values: the way down a belief net."""

        def down(machine: Machine, rows: Array) -> Array:
            machine.load(HIDDEN, rows)
            machine.update(VISIBLE)
            return machine.states(VISIBLE)

        return self._for_each(h, "h", self.n_hidden, self._in_shape, down)

    def reconstruct(self, x: Any) -> Array:
        """`decode(compute(x))`: means both ways, with nothing drawn."""

        def up_and_down(machine: Machine, rows: Array) -> Array:
            machine.load(VISIBLE, rows)
            machine.update(HIDDEN)
            machine.update(VISIBLE)
            return machine.states(VISIBLE)

        return self._for_each(x, "x", self.n_visible, self._in_shape, up_and_down)

    def sample(
        self,
        n: int,
        steps: int = 1000,
        *,
        start: Any = None,
        means: bool = False,
        seed: Seed = None,
    ) -> Array:
        """The visible states (n, n_visible) of `n` independent chains after `steps` Gibbs steps.

        Args:
            start: The chains' first visible states. By default, drawn from the visible bias alone.
            means: Gives the last step's means instead of its draws, which makes better pictures.
        """
        n, steps, means = whole("n", n, least=0), whole("steps", steps), flag("means", means)
        if start is not None:
            start = check_samples(start, self._in_shape, "start")[0]
            if len(start) != n:
                raise ValueError(f"start must have a row for each of {n} chains; got {len(start)}")
        rng = generator(seed)

        def run_chains(machine: Machine, rows: Array) -> Array:
            machine.load(VISIBLE, rows)
            if start is None:
                machine.update(VISIBLE, new_key(rng), scale=0)
            else:
                check_values(rows, self._model.visible, "start")
            for left in reversed(range(steps)):
                machine.update(HIDDEN, new_key(rng))
                machine.update(VISIBLE, new_key(rng) if left or not means else None)
            if not np.isfinite(machine.states(VISIBLE)).all():
                raise NotFiniteError(
                    f"the chains grew without bound within {steps} steps, as those of rectified "
                    "units can: take fewer steps, or pretrain with a larger k or with l2"
                )
            return machine.states(VISIBLE)

        first = np.broadcast_to(np.float32(0), (n, self.n_visible)) if start is None else start
        return self._for_each(first, "start", self.n_visible, self._in_shape, run_chains)

    def free_energy(self, x: Any) -> Array:
        """F for each sample, where p(x) = exp(-F) / Z. Lower is likelier."""
        self._require_energy("free_energy")
        return self._for_each(x, "x", self.n_visible, (), self._free_energy)

    def _free_energy(self, machine: Machine, rows: Array) -> AnyArray:
        check_values(rows, self._model.visible)
        return _energy.free_energy(machine, self._model, rows)

    def log_partition(
        self, *, exact: bool | None = None, chains: int = 100, steps: int = 10_000, seed: Seed = 0
    ) -> float:
        """log Z. By default it is exact if a binary layer has at most 20 units. Otherwise it is
        estimated by annealed importance sampling, with so many `chains` and `steps`."""
        self._require_energy("log_partition")
        chains, steps, rng = whole("chains", chains), whole("steps", steps), generator(seed)
        small = _energy.can_enumerate(self._model)
        if not (small if exact is None else flag("exact", exact)):
            return _energy.annealed_log_partition(self._model, chains, steps, rng)
        if not small:
            raise ValueError(
                f"exact=True needs a binary layer of at most {_energy.MOST_ENUMERATED} units; "
                f"this RBM has {self.n_visible} visible and {self.n_hidden} hidden ones"
            )
        return _energy.exact_log_partition(self._model)

    @cached_property
    def _default_log_partition(self) -> float:
        return self.log_partition()

    def log_likelihood(self, x: Any, **options: Any) -> Array:
        """log p(x) for each sample, in nats. The `options` are those of `log_partition`; without
        any, Z is found once and kept until the weights change."""
        self._require_energy("log_likelihood")

        def free_energy(machine: Machine, rows: Array) -> AnyArray:
            energies = self._free_energy(machine, rows)
            if self._model.visible == Kind.BINARY and ((rows != 0) & (rows != 1)).any():
                raise ValueError(
                    "binary units give a likelihood only to 0s and 1s, but x has values between: "
                    "pass x > 0.5, or compare such samples by free_energy"
                )
            return energies

        energies = self._for_each(x, "x", self.n_visible, (), free_energy)
        log_partition = self.log_partition(**options) if options else self._default_log_partition
        return -energies - np.float32(log_partition)

    def _require_energy(self, method: str) -> None:
        if "rectified" in (self.visible, self.hidden):
            raise ValueError(
                f"{method} is not defined for rectified units, whose draws follow no energy; "
                "compare such models by the error of reconstruct"
            )


class GaussianRBM(RBM):
    """An `RBM` whose visible units are Gaussian with variance 1, for standardised data."""

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        pretraining: ContrastiveDivergence | None = None,
        dropout: float = 0,
        optimizer: Optimizer | None = None,
        *,
        hidden: str = "binary",
        **common: Any,
    ) -> None:
        arguments = n_visible, n_hidden, pretraining, dropout, optimizer
        super().__init__(*arguments, visible="gaussian", hidden=hidden, **common)


class ReluRBM(RBM):
    """An `RBM` with rectified units on both sides, for scaled data that is not negative.

    A unit with activation `a` is drawn as `max(0, a + noise)`, with noise of variance `sigmoid(a)`.
    """

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        pretraining: ContrastiveDivergence | None = None,
        dropout: float = 0,
        optimizer: Optimizer | None = None,
        **common: Any,
    ) -> None:
        arguments = n_visible, n_hidden, pretraining, dropout, optimizer
        super().__init__(*arguments, visible="rectified", hidden="rectified", **common)
