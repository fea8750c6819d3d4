import contextlib

import numpy as np
import pytest
from harness import Certificates, Server


@pytest.fixture(scope="module")
def server():
    """Shared by a file's tests, which keep their resident names apart."""
    with Server() as running:
        yield running


@pytest.fixture
def start_server():
    """Takes the arguments of Server, and stops what it started when the test ends."""
    with contextlib.ExitStack() as started:
        yield lambda *flags, **options: started.enter_context(Server(*flags, **options))


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)
