"""An ONNX graph under construction."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastnn._optional import optional
from fastnn._types import Shape

OPSET, IR_VERSION = 17, 8  # what runtimes have read since 2022


@dataclass(frozen=True)
class Value:
    """A batch in the graph. Images stay in ONNX's layout from one convolution to the next."""

    name: str
    channels_first: bool = False


class Graph:
    def __init__(self) -> None:
        self.onnx = optional("onnx", "onnx", "export_onnx")
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}

    def apply(self, operator: str, *inputs: Value, name: str = "", **attributes: Any) -> Value:
        """The result has the layout of the first input."""
        name, sources = name or f"{operator}_{len(self.nodes)}", [value.name for value in inputs]
        self.nodes.append(self.onnx.helper.make_node(operator, sources, [name], name, **attributes))
        return replace(inputs[0], name=name)

    def constant(self, array: Any, name: str = "", dtype: type = np.float32) -> Value:
        """A name that comes again means the same array, as shared weights are stored once."""
        name = name or f"constant_{len(self.constants)}"
        if name not in self.constants:
            self.constants[name] = self.onnx.numpy_helper.from_array(np.asarray(array, dtype), name)
        return Value(name)

    def integers(self, *values: int) -> Value:
        return self.constant(values, dtype=np.int64)

    def reshaped(self, x: Value, shape: Shape) -> Value:
        return self.apply("Reshape", self.channels_last(x), self.integers(-1, *shape))

    def channels_last(self, x: Value) -> Value:
        return Value(self.apply("Transpose", x, perm=(0, 2, 3, 1)).name) if x.channels_first else x

    def channels_first(self, x: Value, shape: Shape) -> Value:
        """`shape` is one image's, which may lack its channel axis."""
        if x.channels_first:
            return x
        if len(shape) == 2:
            return Value(self.reshaped(x, (1, *shape)).name, True)
        return Value(self.apply("Transpose", x, perm=(0, 3, 1, 2)).name, True)

    def model(self, inputs: dict[str, Shape], outputs: dict[str, Shape]) -> Any:
        helper, real = self.onnx.helper, self.onnx.TensorProto.FLOAT
        ends = [
            [helper.make_tensor_value_info(name, real, ("N", *shapes[name])) for name in shapes]
            for shapes in (inputs, outputs)
        ]
        return helper.make_model(
            helper.make_graph(self.nodes, "net", *ends, list(self.constants.values())),
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="fastnn",
        )
