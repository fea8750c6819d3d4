import asyncio
import contextlib
import inspect

import halfpipe
import pytest
from harness import BIN, Server


@pytest.fixture(scope="session")
def server():
    with halfpipe.LocalServer(command=BIN / "halfpipe-server") as running:
        yield running


@pytest.fixture
def client(server):
    with halfpipe.Client(server.address) as connected:
        yield connected


@pytest.fixture
def start_server():
    """Takes the arguments of harness.Server, whose process a test may kill and replace."""
    with contextlib.ExitStack() as started:
        yield lambda *flags, **options: started.enter_context(Server(*flags, **options))


class Awaited:
    """An AsyncClient or AsyncStream behind the blocking interface, so that one test covers both."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        member = getattr(self._target, name)
        if inspect.iscoroutinefunction(member):
            return lambda *args, **options: self._runner.run(member(*args, **options))
        if name == "stream":
            return lambda *args, **options: Awaited(member(*args, **options), self._runner)
        return member

    def __iter__(self):
        return self

    def __next__(self):
        async def step():
            return await anext(self._target, None)

        if chunk := self._runner.run(step()):
            return chunk
        raise StopIteration


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    """Takes the arguments of a client, and makes one of each kind in turn."""
    with asyncio.Runner() as runner, contextlib.ExitStack() as clients:

        def make(*args, **options):
            if request.param == "blocking":
                made = halfpipe.Client(*args, **options)
            else:
                made = Awaited(halfpipe.AsyncClient(*args, **options), runner)
            clients.callback(made.close)
            return made

        yield make
