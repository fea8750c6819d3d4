import halfpipe
import pytest
from harness import BIN


@pytest.fixture(scope="session")
def server():
    with halfpipe.LocalServer(command=BIN / "halfpipe-server") as running:
        yield running


@pytest.fixture
def client(server):
    with halfpipe.Client(server.address) as connected:
        yield connected
