"""The base of the layers that slide a window over an image; a dense layer's is one pixel."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

from fastnn._fusion import Part, Slide
from fastnn._geometry import Geometry
from fastnn._kernels.window import Weights, WindowOp
from fastnn._steps import Place
from fastnn._types import Array, Grads, Shape, Size
from fastnn.layers.base import Layer, as_image
from fastnn.layers.shape import Reshape


class WindowLayer(Layer):
    _spatial_name: ClassVar[str] = ""  # in the state: the weights that work within a channel,
    _mixing_name: ClassVar[str] = ""  # and those that mix channels
    _bias_name: ClassVar[str] = "bias"
    _derived: ClassVar[tuple[str, ...]] = ("_weights",)

    @abstractmethod
    def _geometry(self, image: Shape) -> Geometry: ...

    @abstractmethod
    def _make_op(self, geometry: Geometry, image: Shape) -> WindowOp: ...

    def _image(self, insize: Size) -> Shape:
        """The input as the kernel sees it; its last axis is the channels."""
        return as_image(insize)

    def _filters(self, channels: int) -> int:
        return channels

    def _outsize_for(self, insize: Size) -> Size:
        image = self._image(insize)
        return (*self._geometry(image).out, self._filters(image[-1]))

    def _flops(self) -> int:
        geometry = self._geometry(self._image(self._in_shape))
        taps = geometry.kernel[0] * geometry.kernel[1] * self._out_shape[-1]
        multiplies = sum(self._state[name].size for name in self._kernel_names)
        return geometry.out[0] * geometry.out[1] * (2 * multiplies or taps)

    @cached_property
    def _op(self) -> WindowOp:
        image = self._image(self._in_shape)
        return self._make_op(self._geometry(image), image)

    @cached_property
    def _weights(self) -> Weights:
        names = self._spatial_name, self._mixing_name, self._bias_name
        return Weights(self._op, *map(self._state.get, names))

    def _name_gradients(
        self, grads: Grads, prefix: str, spatial: Array, mixing: Array, bias: Array
    ) -> None:
        if self._spatial_name:
            grads[prefix + self._spatial_name] = spatial
        if self._mixing_name:
            grads[prefix + self._mixing_name] = mixing
        if self._bias_name in self._state:
            grads[prefix + self._bias_name] = bias

    def _parts(self, place: Place) -> list[Part]:
        return [*self._adapters(place), Slide(self, place)]

    def _adapters(self, place: Place) -> list[Part]:
        """What brings the input into the kernel's form."""
        image = self._image(self._in_shape)
        if image == self._in_shape:
            return []
        return Reshape(image, insize=self._in_shape)._parts(place)
