"""A server process that lasts as long as a script or a test needs it."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Sequence
from typing import IO, Self

from halfpipe._credentials import File

# The server logs this once it has loaded its tensors.
_READY = re.compile(r"is listening on (.+)\n")


class LocalServer:
    """Starts `halfpipe-server` with `flags` on a free loopback port, and waits until it is ready.

    `command` is the server's path, or a whole command. By default it is $HALFPIPE_SERVER, or else
    `halfpipe-server` on PATH. The server stops at the end of a `with` block, on `close()`, or when
    this object is dropped or Python exits. Ctrl-C at the terminal reaches it too.
    """

    def __init__(self, *flags: str, command: File | Sequence[File] | None = None) -> None:
        if command is None:
            command = shlex.split(os.environ.get("HALFPIPE_SERVER") or "halfpipe-server")
        words = [command] if isinstance(command, str | os.PathLike) else list(command)
        if not shutil.which(words[0]):
            raise FileNotFoundError(
                f"there is no program {os.fspath(words[0])!r}; put halfpipe-server on PATH, or its "
                "path in HALFPIPE_SERVER"
            )
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*words, "--listen=127.0.0.1:0", *flags, "--log_level=info"],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        self._whole_log = ""
        self._stop = weakref.finalize(self, _stop, self.process, self._log)
        try:
            self.address = self._wait_until_ready()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets running calls finish, and waits for the server to exit."""
        self._whole_log += self._stop() or ""

    def log(self) -> str:
        """What the server has logged so far."""
        return self._whole_log if self._log.closed else _read(self._log)

    def _wait_until_ready(self) -> str:
        while not (ready := _READY.search(self.log())):
            if self.process.poll() is not None:
                raise RuntimeError(f"the server did not start:\n{self.log().rstrip()}")
            time.sleep(0.005)
        return ready[1]


def _stop(process: subprocess.Popen[bytes], log: IO[bytes]) -> str:
    with log:
        process.terminate()
        process.wait()
        return _read(log)


def _read(log: IO[bytes]) -> str:
    # The server writes at the file's offset, so this must not move it.
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")
