"""`python -m fastnn` tells how fastnn runs on this machine."""

from fastnn import __version__, cpu_target, get_num_threads
from fastnn.runtime import thread_reason

if __name__ == "__main__":
    print(f"fastnn {__version__}")
    print(f"target: {cpu_target()}")
    print(f"threads: {get_num_threads()} ({thread_reason()})")
