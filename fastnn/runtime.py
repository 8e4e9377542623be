"""The threads and memory that fastnn uses."""

from fastnn._cores import default_threads
from fastnn._kernels import memory, parallel
from fastnn._options import whole


def set_num_threads(n: int) -> None:
    """Makes kernels use `n` threads. Results are bit-identical at any count."""
    parallel.choose_threads(whole("n", n, most=parallel.most_threads))


def get_num_threads() -> int:
    """The number of threads that a large kernel would use now."""
    return parallel.thread_count()


def thread_reason() -> str:
    """Why `get_num_threads` gives what it does."""
    if not parallel.has_openmp:
        return "built without OpenMP"
    count, reason = default_threads()
    return reason if count == get_num_threads() else "set while running"


def release_memory() -> None:
    """Gives the memory that is kept for reuse between steps back to the system."""
    parallel.release_scratch()
    memory.release()
