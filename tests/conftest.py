import pytest
from hypothesis import settings

import fastnn

settings.register_profile("fastnn", deadline=None, derandomize=True, max_examples=60, database=None)
settings.register_profile("emulated", settings.get_profile("fastnn"), max_examples=10)
settings.load_profile("fastnn")


@pytest.fixture(autouse=True)
def repeatable():
    fastnn.seed(0)
    threads = fastnn.get_num_threads()
    yield
    fastnn.set_num_threads(threads)
