"""fastnn beside its peers. `python -m bench --help` tells how to run it."""
