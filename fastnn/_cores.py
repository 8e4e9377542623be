"""How many threads this process may use."""

import os

_RANKS_ON_NODE = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)


def _count_in(variable: str) -> int:
    """The first count in a variable such as "4", "4,2" or Slurm's "4(x2)"; 0 if there is none."""
    text = os.environ.get(variable, "").replace("(", ",").split(",")[0].strip()
    return int(text) if text.isdecimal() else 0


def default_threads() -> tuple[int, str]:
    """The thread count to use unless told otherwise, and the reason for it."""
    if asked := _count_in("OMP_NUM_THREADS"):
        return asked, "OMP_NUM_THREADS"
    import joblib  # slow to import, so not before the first large kernel

    usable, cores = joblib.cpu_count(), joblib.cpu_count(only_physical_cores=True)
    machine = os.cpu_count() or usable
    narrowed = usable < machine
    limits = [(cores, "the affinity mask or CPU quota" if narrowed else "the physical cores")]
    for variable in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        if allotted := _count_in(variable):
            limits.append((allotted, variable))
    if ranks := next(filter(None, map(_count_in, _RANKS_ON_NODE)), 0):
        # A launcher that binds each rank to its own cores has done the dividing already.
        bound = narrowed and _affinity() * ranks <= (_count_in("SLURM_CPUS_ON_NODE") or machine)
        shared = min(cores, _count_in("SLURM_CPUS_ON_NODE") or cores)
        if not bound:
            limits.append((max(shared // ranks, 1), f"{ranks} ranks share this node"))
    return min(limits, key=lambda limit: limit[0])


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
