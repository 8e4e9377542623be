from fastnn._augment_options import AugmentOptions
from fastnn._types import AnyArray, Indices

def random_draws(
    options: AugmentOptions, height: int, width: int, key: int, member: int, positions: Indices
) -> AnyArray: ...
def central_draws(options: AugmentOptions, height: int, width: int, count: int) -> AnyArray: ...
