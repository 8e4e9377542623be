"""The processes that share a job: those of an MPI communicator, or this one alone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fastnn._optional import optional
from fastnn._types import AnyArray

T = TypeVar("T")
PATIENCE = 300  # hundredths of a second that a failing rank waits for the others to fail too
PASSED_ON = (ValueError, TypeError, OSError)  # other ranks raise these too, not a RuntimeError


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

    def largest(self, array: AnyArray) -> AnyArray:
        """Replaces `array` by its largest values over the ranks."""
        if self.size > 1:
            self.comm.Allreduce(self.mpi.IN_PLACE, array, self.mpi.MAX)
        return array

    def gather(self, value: T) -> list[T]:
        """Each rank's value."""
        return list(self.comm.allgather(value)) if self.size > 1 else [value]

    def from_rank(self, rank: int, value: T) -> T:
        result: T = self.comm.bcast(value, rank) if self.size > 1 else value
        return result

    def from_first(self, value: T) -> T:
        return self.from_rank(0, value)

    def require_same(self, what: str, value: object) -> None:
        values = self.gather(value)
        if any(other != value for other in values):
            raise ValueError(f"all ranks must have the same {what}; got {values}")

    def copy_state_from_first(self, net: Any) -> None:
        if self.size > 1:
            net.load_state(self.from_first(net.state()))

    @contextmanager
    def those(self, chosen: list[bool]) -> Iterator["Ranks"]:
        """The ranks that are chosen, for a rank that is; the rest, for one that is not."""
        if all(chosen):
            yield self
            return
        part = self.comm.Split(int(chosen[self.rank]), self.rank)
        yield Ranks(part)
        part.Free()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If a block without communication raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            kind = next((kind for kind in PASSED_ON if isinstance(error, kind)), RuntimeError)
            self.gather((kind, f"{type(error).__name__}: {error}"))
            raise
        for rank, failure in enumerate(self.gather(tuple[Any, ...]())):
            if failure:
                raise failure[0](f"rank {rank} failed with {failure[1]}")

    @contextmanager
    def aborting(self) -> Iterator[None]:
        """If a block that communicates raises on only some ranks, the others may wait for ever: so
        the exit of this process will end them too."""
        if self.size == 1:
            yield
            return
        aside = self.comm.Dup()  # where no message of the block is under way
        try:
            yield
        except BaseException:
            if not _soon(aside.Ibarrier()):
                optional("mpi4py.run", "mpi4py", "comm=").set_abort_status(1)
                raise
            aside.Free()
            raise
        aside.Free()


def _soon(request: Any) -> bool:
    for _ in range(PATIENCE):
        if request.Test():
            return True
        time.sleep(0.01)
    return False
