"""The processes that share a job: those of an MPI communicator, or this one alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fastnn._optional import optional
from fastnn._types import AnyArray

T = TypeVar("T")


class Ranks:
    """Every rank must call the same methods in the same order."""

    def __init__(self, comm: Any = None) -> None:
        self.comm, self.rank, self.size = comm, 0, 1
        if comm is not None:
            self.mpi = optional("mpi4py.MPI", "mpi4py", "comm=")
            if not isinstance(comm, self.mpi.Intracomm):
                raise TypeError(f"comm must be a communicator such as MPI.COMM_WORLD; got {comm!r}")
            self.rank, self.size = comm.Get_rank(), comm.Get_size()

    def share(self, count: int) -> range:
        """This rank's positions among `count`. There may be none."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def add_up(self, array: AnyArray) -> None:
        """Replaces `array` by its sum over the ranks."""
        if self.size > 1:
            self.comm.Allreduce(self.mpi.IN_PLACE, array)

    def gather(self, value: T) -> list[T]:
        """Each rank's value."""
        return list(self.comm.allgather(value)) if self.size > 1 else [value]

    def from_first(self, value: T) -> T:
        """Rank 0's value."""
        result: T = self.comm.bcast(value) if self.size > 1 else value
        return result

    def require_same(self, what: str, value: object) -> None:
        if any(other != value for other in self.gather(value)):
            raise ValueError(f"all ranks must have the same {what}; got {self.gather(value)}")

    def copy_state_from_first(self, net: Any) -> None:
        if self.size > 1:
            net.load_state(self.from_first(net.state()))

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If a block without communication raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, message in enumerate(self.gather("")):
            if message:
                raise RuntimeError(f"rank {rank} failed with {message}")

    @contextmanager
    def aborting(self) -> Iterator[None]:
        """If a block that communicates raises, the others may wait for ever: so the exit of this
        process will end them too."""
        try:
            yield
        except BaseException:
            if self.size > 1:
                optional("mpi4py.run", "mpi4py", "comm=").set_abort_status(1)
            raise
