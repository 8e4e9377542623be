"""Xception nets (Chollet, arXiv 1610.02357) from a short description."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastnn._arrays import as_size
from fastnn._options import choice, flag, fraction, listed, non_negative, whole
from fastnn.layers.activation import Dropout, ReLU, Softmax
from fastnn.layers.conv import Conv2D, SeparableConv2D
from fastnn.layers.dense import Dense
from fastnn.layers.norm import BatchNorm
from fastnn.layers.pool import GlobalAvgPool2D, MaxPool2D
from fastnn.nets import AbstractNet, MultiLayerNet, Residual

__all__ = ["XceptionNet"]

Entry = tuple[Any, ...]
FORMS = {"conv": ("filters", "down"), "sconv_pool": ("f1", "f2"), "sconv": ("filters",)}
MOST_MIDDLE_BLOCKS = 1000


def XceptionNet(
    input_shape: Sequence[int] = (299, 299, 3),
    n_classes: int | None = 1000,
    entry_flow: Sequence[Entry] | None = None,
    middle_flow_repeat: int = 8,
    exit_flow: Sequence[Any] = (728, 1024, 1536, 2048),
    dropout_rate: float = 0.5,
    l2_weight: float = 1e-4,
    *,
    first_two_conv: tuple[int, int, bool] | None = None,
    maxpool_block: Sequence[int] | None = None,
    stem_padding: str = "same",
    pool_padding: str | int = "same",
    epsilon: float = 1e-3,
) -> MultiLayerNet:
    """Builds an Xception as an ordinary `MultiLayerNet`. The defaults give the paper's.

    Kernels are 3x3. Every convolution has no bias, `l2=l2_weight`, and a batch norm after it.

    `entry_flow` lists `("conv", filters, down)` and `("sconv_pool", f1, f2)` entries, a "conv"
    first. Or give it in short: `first_two_conv=(32, 64, True)` for two "conv" entries, the first
    of stride 2 if the flag is true, and `maxpool_block=(128, 256, 728)` for an "sconv_pool" of each
    width. `exit_flow` lists "sconv_pool" and `("sconv", filters)` entries, or widths alone: two for
    an "sconv_pool", then one for each "sconv". `stem_padding` is that of the "conv" entries,
    `pool_padding` ("same" or 1) that of the max-pools, and `epsilon` that of the batch norms.

    The head is a global average, dropout, a dense layer and softmax; `n_classes=None` stops after
    the average.
    """
    insize = as_size(input_shape, "input_shape")
    if isinstance(insize, list) or len(insize) not in (2, 3):
        raise ValueError(f"input_shape must be (height, width, channels); got {input_shape!r}")
    entries = _entry_flow(entry_flow, first_two_conv, maxpool_block)
    exits = _checked_flow("exit_flow", _exit_entries(exit_flow), ("sconv_pool", "sconv"))
    repeats = whole("middle_flow_repeat", middle_flow_repeat, least=0, most=MOST_MIDDLE_BLOCKS)
    rate = fraction("dropout_rate", dropout_rate)
    blocks = _Blocks(
        non_negative("l2_weight", l2_weight),
        choice("stem_padding", stem_padding, ("same", "valid")),
        _pool_padding(pool_padding),
        epsilon,
    )
    width = entries[-1][1 if entries[-1][0] == "conv" else 2]
    layers: list[AbstractNet] = []
    previous = ""
    for kind, *options in [*entries, *[("middle", width)] * repeats, *exits]:
        if kind == "sconv_pool":
            options.append(previous == "conv")
        layers += getattr(blocks, kind)(*options)
        previous = kind
    layers.append(GlobalAvgPool2D())
    if n_classes is not None:
        layers += [Dropout(rate), Dense(whole("n_classes", n_classes)), Softmax()]
    return MultiLayerNet(layers, insize)


@dataclass
class _Blocks:
    """The layers of each kind of entry."""

    l2: float
    stem_padding: str
    pool_padding: str | int
    epsilon: float

    def norm(self) -> AbstractNet:
        return BatchNorm(epsilon=self.epsilon)

    def conv(self, filters: int, down: bool) -> list[AbstractNet]:
        conv = Conv2D(filters, 3, 2 if down else 1, self.stem_padding, bias=False, l2=self.l2)
        return [conv, self.norm(), ReLU()]

    def separable(self, filters: int) -> list[AbstractNet]:
        return [SeparableConv2D(filters, 3, padding="same", bias=False, l2=self.l2), self.norm()]

    def sconv(self, filters: int) -> list[AbstractNet]:
        return [*self.separable(filters), ReLU()]

    def sconv_pool(self, first: int, second: int, rectified: bool) -> list[AbstractNet]:
        body = [*self.sconv(first), *self.separable(second), MaxPool2D(3, 2, self.pool_padding)]
        shortcut = [Conv2D(second, 1, 2, "same", bias=False, l2=self.l2), self.norm()]
        opening = [] if rectified else [ReLU()]
        return [Residual(MultiLayerNet([*opening, *body]), MultiLayerNet(shortcut))]

    def middle(self, filters: int) -> list[AbstractNet]:
        body = [layer for _ in range(3) for layer in (ReLU(), *self.separable(filters))]
        return [Residual(MultiLayerNet(body))]


def _pool_padding(value: Any) -> str | int:
    if isinstance(value, str):
        return choice("pool_padding, unless it is 1,", value, ("same",))
    return whole("pool_padding", value, most=1)


def _entry_flow(entry_flow: Any, first_two_conv: Any, maxpool_block: Any) -> list[Entry]:
    if entry_flow is not None:
        if first_two_conv is not None or maxpool_block is not None:
            raise ValueError("give entry_flow, or first_two_conv and maxpool_block, but not both")
        entries = _checked_flow("entry_flow", entry_flow, ("conv", "sconv_pool"))
        if not entries or entries[0][0] != "conv":
            found = f"entry_flow[0] is {entries[0]!r}" if entries else "it is empty"
            raise ValueError(f'entry_flow must start with a "conv" entry; {found}')
        return entries
    stem = listed("first_two_conv", (32, 64, True) if first_two_conv is None else first_two_conv)
    if len(stem) != 3:
        raise ValueError(f"first_two_conv must be (filters, filters, down); got {first_two_conv!r}")
    widths = _widths("maxpool_block", (128, 256, 728) if maxpool_block is None else maxpool_block)
    first, second = _widths("first_two_conv", stem[:2])
    return [
        ("conv", first, flag("first_two_conv[2]", stem[2])),
        ("conv", second, False),
        *[("sconv_pool", width, width) for width in widths],
    ]


def _exit_entries(exit_flow: Any) -> list[Any]:
    entries = listed("exit_flow", exit_flow)
    if not entries or isinstance(entries[0], (tuple, list, str)):
        return entries
    widths = _widths("exit_flow", entries)
    if len(widths) < 2:
        raise ValueError(f"exit_flow, given as widths, needs at least two; got {exit_flow!r}")
    return [("sconv_pool", *widths[:2]), *[("sconv", width) for width in widths[2:]]]


def _widths(name: str, widths: Any) -> list[int]:
    return [whole(f"{name}[{i}]", width) for i, width in enumerate(listed(name, widths))]


def _checked_flow(name: str, flow: Any, kinds: tuple[str, ...]) -> list[Entry]:
    entries = []
    for i, entry in enumerate(listed(name, flow)):
        where = f"{name}[{i}], {entry!r},"
        kind = entry[0] if isinstance(entry, (tuple, list)) and entry else None
        if kind not in kinds or len(entry) != 1 + len(FORMS[kind]):
            forms = " or ".join(f"({option!r}, {', '.join(FORMS[option])})" for option in kinds)
            raise ValueError(f"{where} must be {forms}")
        values = [
            (flag if field == "down" else whole)(f"in {where} {field}", value)
            for field, value in zip(FORMS[kind], entry[1:], strict=True)
        ]
        entries.append((kind, *values))
    return entries
