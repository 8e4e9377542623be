from fastnn._types import Array, Indices

RULES: tuple[str, ...]

def mine(
    distances: Array, labels: Indices, margin: float, rule: str
) -> tuple[Array, Array, Array]: ...
def gradient(x: Array, weights: Array, scale: float) -> Array: ...
