"""The contract that every net follows, and the containers that plug nets together."""

from __future__ import annotations

import copy
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

from fastnn._arrays import as_floats, as_size, check_samples, each, take
from fastnn._builtin import Builtin, check_contract, label, members_of, parts_of
from fastnn._fusion import Part, fuse
from fastnn._joined import Joined
from fastnn._options import unpacked, whole
from fastnn._pretraining import pretrain_each, pretrain_stack, pretraining_samples
from fastnn._program import Program, nets_in
from fastnn._scope import scope
from fastnn._sizing import attach, known_insize, outsize_of, state_shapes_of
from fastnn._steps import Branches, Place, Shared, Skip
from fastnn._types import AnyArray, Data, Grads, Shape, Size
from fastnn._updating import Member
from fastnn.optim import Optimizer

NetT = TypeVar("NetT", bound="AbstractNet")
DEEPEST_NESTING = 100
MOST_TWINS = 100_000


class AbstractNet(ABC):
    """A function with weights. Define the five abstract methods, and it works in every container.

    Samples lie along the first axis. A size is a tuple of ints; a group's is a list of sizes.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """A built-in `compute` would go around a subclass's own `forward`."""
        super().__init_subclass__(**options)
        compute, forward = (getattr(cls, name) for name in ("compute", "forward"))
        if compute is Builtin.compute and forward is not Builtin.forward:
            cls.compute = AbstractNet.compute  # type: ignore[method-assign]

    @abstractmethod
    def insize(self) -> Size:
        """The size of one input sample."""

    @abstractmethod
    def outsize(self) -> Size:
        """The size of one output sample."""

    @abstractmethod
    def forward(self, x: Any) -> tuple[Data, Any]:
        """The training pass on a batch: the output, and whatever `backprop` will need."""

    @abstractmethod
    def backprop(self, saved: Any, out_err: Any) -> tuple[Grads, Data]:
        """From the cost's derivative by the output: those by the weights (a dict, summed over the
        batch) and by the input. Changes nothing."""

    @abstractmethod
    def gradientupdate(self, grads: Mapping[str, Any]) -> None:
        """Applies the gradients from `backprop`, in place."""

    def compute(self, x: Any) -> Data:
        """Inference on one sample or on a batch, answered in kind."""
        batch, alone = check_samples(x, as_size(self.insize()), "x", allow_one=True)
        with scope(frozen=True):
            y = self.forward(each(lambda array: as_floats(array, "x"), batch))[0]
        y = check_samples(y, as_size(self.outsize()), f"{label(self)}.forward's output")[0]
        y = each(lambda array: array.astype("float32"), y)
        return take(y, 0) if alone else y

    def pretrain(self, x: Any) -> Any:  # noqa: B027
        """Unsupervised training. By default, none."""

    def copy(self: NetT) -> NetT:
        """An independent net, with copies of all that this one holds."""
        return copy.deepcopy(self)


class Container(Builtin, AbstractNet):
    """Holds the very nets that it is given. `net[i]` is a child, whose names start with "i."."""

    def __init__(self, children: Iterable[Any], insize: Any, optimizer: Optimizer | None) -> None:
        super().__init__(optimizer)
        if not isinstance(unpacked(children), Iterable):
            raise TypeError(f"nets must be a list of nets; got {label(children)}")
        self._children = list(children)
        self._check_children(self._children)
        insize = self._insize_of_children() if insize is None else as_size(insize)
        if insize is not None:
            self._bind(insize)

    @abstractmethod
    def _insize_of_children(self) -> Size | None: ...

    def _bind(self, insize: Size) -> None:
        outsize = self._outsize_for(insize)
        self._build(insize)
        self._sizes = insize, outsize

    @cached_property
    def _checked_at(self) -> int:
        return -1

    def _known_sizes(self) -> tuple[Size, Size]:
        sizes = super()._known_sizes()
        if self._checked_at != Program.structure_version:  # a container inside may have grown
            self._check_children(self._children)
            self._sizes = sizes = sizes[0], self._outsize_for(sizes[0])
            self._checked_at = Program.structure_version
        return sizes

    def _check_children(self, children: list[Any]) -> None:
        seen = {id(self)}
        for child in children:
            check_contract(child, f"each member of a {label(self)}")
            for prefix, net in nets_in(child):
                if id(net) in seen:
                    raise ValueError(
                        f"one {label(net)} instance would appear twice in this {label(self)}: "
                        "use SiameseNet to share weights, or copy() for an independent net"
                    )
                if prefix.count(".") >= DEEPEST_NESTING:
                    raise ValueError(f"containers may nest at most {DEEPEST_NESTING} deep")
                seen.add(id(net))

    def _place_of(self, position: int, place: Place) -> Place:
        return place.child(position)

    def _parts_of(self, position: int, place: Place) -> list[Part]:
        return parts_of(self._children[position], self._place_of(position, place))

    def _members(self, place: Place, owners: tuple[Builtin, ...]) -> Iterator[Member]:
        for position, child in enumerate(self._children):
            yield from members_of(child, self._place_of(position, place), (self, *owners))

    def state(self) -> dict[str, AnyArray]:
        """A copy of every weight and statistic. A user's net adds its own if it has `state`."""
        self._known_sizes()
        return {
            f"{position}.{name}": array if isinstance(child, Builtin) else copy.copy(array)
            for position, child in enumerate(self._children)
            if hasattr(child, "state")
            for name, array in child.state().items()
        }

    def _state_shapes(self) -> dict[str, Shape]:
        self._known_sizes()
        return {
            f"{position}.{name}": shape
            for position, child in enumerate(self._children)
            for name, shape in state_shapes_of(child).items()
        }

    def _load(self, arrays: dict[str, AnyArray]) -> None:
        by_child: dict[int, dict[str, AnyArray]] = {}
        for key, array in arrays.items():
            position, name = key.split(".", 1)
            by_child.setdefault(int(position), {})[name] = array
        for index, own in by_child.items():
            child = self._children[index]
            if not isinstance(child, Builtin):  # a user's load_state may want all, and keep them
                own = {**child.state(), **{name: array.copy() for name, array in own.items()}}
            child.load_state(own)

    def __getitem__(self, position: int) -> Any:
        return self._children[whole("position", position, least=-(2**40))]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._children)

    def __len__(self) -> int:
        return len(self._children)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        sizes = "" if self._sizes is None else "  # {} -> {}".format(*self._sizes)
        children = "".join(f"{child!r},\n" for child in self._children)
        return f"{label(self)}({sizes}\n{textwrap.indent(children, '    ')})"


class MultiLayerNet(Container):
    """Nets in a row. Each takes its input size from the one before it.

    `insize` may be left out if the first net has one, or until this net joins a container.
    """

    def __init__(
        self, nets: Iterable[Any] = (), insize: Any = None, *, optimizer: Optimizer | None = None
    ) -> None:
        self._frozen = 0
        super().__init__(nets, insize, optimizer)

    def add(self, net: Any) -> None:
        """Puts `net` on top."""
        self._check_children([*self._children, net])
        if self._sizes is not None:
            insize, joint = self._sizes[0], self._outsize_for(self._sizes[0])
            outsize = outsize_of(net, joint, self._source_of(len(self)))
            attach(net, joint)
            self._sizes = insize, outsize
        elif not self._children and (first := known_insize(net)) is not None:
            self._sizes = first, outsize_of(net, first, self._source_of(0))
        self._children = [*self._children, net]  # a shallow copy keeps its own list
        Program.structure_version += 1

    def freeze_below(self, n: int) -> None:
        """The first `n` nets keep all their state and run as in inference; 0 thaws them all."""
        self._frozen = whole("n", n, least=0, most=len(self))
        Program.structure_version += 1

    def pretrain(self, x: Any, **options: Any) -> Any:
        """Pretrains each net that is not frozen on the output of those below it, bottom up."""
        return pretrain_stack(self._children, self._frozen, pretraining_samples(self, x), options)

    def __getitem__(self, position: int | slice) -> Any:
        """A child. A slice gives a net of those same children, frozen as they are here."""
        if not isinstance(position, slice):
            return super().__getitem__(position)
        start, stop, step = position.indices(len(self))
        if step != 1:
            raise ValueError(f"a slice of a net must have a step of 1; got {step}")
        insize = None
        if self._sizes is not None:
            insize = self[start].insize() if start < len(self) else self.outsize()
        part = MultiLayerNet(self._children[start:stop], insize, optimizer=self.optimizer)
        part.lr_scale, part._frozen = self.lr_scale, min(max(self._frozen - start, 0), len(part))
        return part

    def _source_of(self, position: int) -> str:
        return label(self._children[position - 1]) if position else f"{label(self)}'s input"

    def _insize_of_children(self) -> Size | None:
        return known_insize(self._children[0]) if self._children else None

    def _outsize_for(self, insize: Size) -> Size:
        for position, child in enumerate(self._children):
            insize = outsize_of(child, insize, self._source_of(position))
        return insize

    def _build(self, insize: Size) -> None:
        for child in self._children:
            attach(child, insize)
            insize = as_size(child.outsize())

    def _place_of(self, position: int, place: Place) -> Place:
        return place.child(position, frozen=position < self._frozen)

    def _parts(self, place: Place) -> list[Part]:
        return [part for position in range(len(self)) for part in self._parts_of(position, place)]


class ParallelNet(Container):
    """Sends member i of a group through net i. Follow it with a layer that merges a group."""

    def __init__(
        self, nets: Iterable[Any], insize: Any = None, *, optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(nets, insize, optimizer)

    def pretrain(self, x: Any, **options: Any) -> Any:
        """Pretrains each net on its own member of the group."""
        return pretrain_each(self._children, pretraining_samples(self, x), options)

    def _insize_of_children(self) -> Size | None:
        if not self._children:
            raise ValueError("nets must hold at least one net")
        known = [size for child in self if (size := known_insize(child)) is not None]
        return known if len(known) == len(self) else None

    def _outsize_for(self, insize: Size) -> Size:
        if not isinstance(insize, list) or len(insize) != len(self):
            raise ValueError(f"ParallelNet takes a group of {len(self)}; got size {insize}")
        return [
            outsize_of(child, insize[i], f"member {i} of the group") for i, child in enumerate(self)
        ]

    def _build(self, insize: Size) -> None:
        for child, size in zip(self, insize, strict=True):
            attach(child, as_size(size))

    def _parts(self, place: Place) -> list[Part]:
        return [Branches(*(fuse(self._parts_of(i, place)) for i in range(len(self))))]


class SiameseNet(Container):
    """Sends all `n` members of a group through the one `net`, as one batch. So they share its
    weights and batch statistics, and a step updates it once."""

    def __init__(
        self, net: Any, n: int = 2, insize: Any = None, *, optimizer: Optimizer | None = None
    ) -> None:
        self.n = whole("n", n, most=MOST_TWINS)
        super().__init__([net], insize, optimizer)

    def pretrain(self, x: Any, **options: Any) -> Any:
        """Pretrains the net once, on the samples of all the members."""
        joined = each(Joined, self.insize()[0], *pretraining_samples(self, x))
        return pretrain_each(self._children, [joined], options)

    def _insize_of_children(self) -> Size | None:
        size = known_insize(self[0])
        return None if size is None else [size] * self.n

    def _outsize_for(self, insize: Size) -> Size:
        if not isinstance(insize, list) or insize != [insize[0]] * self.n:
            raise ValueError(
                f"SiameseNet takes a group of n={self.n} members of one size; got size {insize}"
            )
        return [outsize_of(self[0], insize[0], "each member of the group")] * self.n

    def _build(self, insize: Size) -> None:
        attach(self[0], as_size(insize[0]))

    def _place_of(self, position: int, place: Place) -> Place:
        return place.child(position, passes=self.n)

    def _parts(self, place: Place) -> list[Part]:
        return [Shared(fuse(self._parts_of(0, place)), self.n)]


class Residual(Container):
    """`body(x) + shortcut(x)`. Without a shortcut, `body(x) + x`."""

    def __init__(
        self,
        body: Any,
        shortcut: Any = None,
        insize: Any = None,
        *,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__([body] if shortcut is None else [body, shortcut], insize, optimizer)

    def pretrain(self, x: Any, **options: Any) -> Any:
        """Pretrains the body and the shortcut, each on `x`."""
        return pretrain_each(self._children, [pretraining_samples(self, x)] * len(self), options)

    def _insize_of_children(self) -> Size | None:
        return next(filter(None, map(known_insize, self)), None)

    def _outsize_for(self, insize: Size) -> Size:
        body, *others = [outsize_of(child, insize, "Residual's input") for child in self]
        shortcut = others[0] if others else insize
        if body != shortcut:
            other = label(self[1]) if others else "the identity"
            raise ValueError(
                f"Residual's body, {label(self[0])}, gives size {body}, "
                f"but its shortcut, {other}, gives size {shortcut}"
            )
        return body

    def _build(self, insize: Size) -> None:
        for child in self:
            attach(child, insize)

    def _parts(self, place: Place) -> list[Part]:
        shortcut = self._parts_of(1, place) if len(self) > 1 else []
        return [Skip(fuse(self._parts_of(0, place)), fuse(shortcut), place)]
