"""The compiled loops. They take C-ordered float32 arrays; the layers check everything else."""

from fastnn._target import add_compiled_modules

add_compiled_modules(__name__)
