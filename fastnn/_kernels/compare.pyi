from fastnn._types import AnyArray, Array

def scattered(matrix: AnyArray, count: int) -> Array: ...

class Comparison:
    met_bad_value: bool

class Table(Comparison):
    def __init__(self, metric: str, a: AnyArray, b: AnyArray) -> None: ...
    def fill(self, a: Array, b: Array, out: Array) -> None: ...
