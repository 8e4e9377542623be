from typing import Any

from fastnn._augment_options import AugmentOptions
from fastnn._types import AnyArray, Array, Indices, Seed

__all__ = ["Augmenter", "augment", "center_crop"]

class Augmenter(AugmentOptions):
    def __call__(
        self, images: Any, labels: Any = None, seed: Seed = None, *, out: Array | None = None
    ) -> Any: ...
    def prepare(self, images: Any) -> Any: ...
    def for_masks(self) -> Augmenter: ...
    def _apply(
        self,
        images: Any,
        labels: Any,
        key: int,
        positions: Indices | None = None,
        out: Array | None = None,
    ) -> tuple[Any, Any]: ...
    def _render(self, batch: AnyArray, draws: AnyArray, out: Array | None = None) -> Array: ...

def augment(
    images: Any,
    resize: int | tuple[int, int] | None = None,
    horizontal_flip: bool = False,
    vertical_flip: bool = False,
    rotate: float = 0,
    noise_probability: float = 0,
    color_aug_probability: float = 0,
    mixup: float = 0,
    *,
    crop: str = "batch",
    pad: int = 0,
    shift: float = 0,
    zoom: float = 0,
    interpolation: str = "bilinear",
    preprocess: Any = None,
    value_range: tuple[float, float] | None = None,
    labels: Any = None,
    n_classes: int | None = None,
    seed: Seed = None,
    out: Array | None = None,
) -> Any: ...
def center_crop(
    images: Any,
    size: int | tuple[int, int],
    preprocess: Any = None,
    value_range: tuple[float, float] | None = None,
) -> Array: ...
