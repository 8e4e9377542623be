from fastnn._types import AnyArray, Array

class Comparison:
    met_bad_value: bool
    def __init__(self, metric: str, rows: int, b: AnyArray) -> None: ...

class Table(Comparison):
    def fill(self, a: Array, b: Array, out: Array) -> None: ...
