"""The memory of this process, as Linux counts it."""

import re
from pathlib import Path


def resident_megabytes(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def peak_growth(run):
    """In megabytes, over one call."""
    before = resident_megabytes()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    run()
    return resident_megabytes("VmHWM") - before
