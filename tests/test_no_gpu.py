"""The server on a machine without a GPU."""

import re
import subprocess
from pathlib import Path

import pytest
from harness import BIN, TIMEOUT, eventually

without_gpu = pytest.mark.skipif(
    any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/dxg").exists(),
    reason="this machine has a GPU",
)


def test_the_server_links_no_cuda_library():
    libraries = subprocess.check_output(["ldd", BIN / "halfpipe-server"], text=True)
    assert "libc.so" in libraries
    assert not re.search("libcuda|libcublas|libnvrtc", libraries)


@without_gpu
def test_device_cuda_refuses_to_start_and_says_why(start_server):
    server = start_server("--device=cuda", wait=False)
    assert server.process.wait(TIMEOUT) > 0
    assert re.search(r"--device=cuda found no GPU: \w", server.log())


@without_gpu
def test_device_auto_serves_from_the_cpu_and_says_why_once(start_server):
    server = start_server("--device=auto")
    assert server.run("arange(3) * 2")["result"].tolist() == [0, 2, 4]
    eventually(lambda: "device cpu" in server.log())
    assert len(re.findall(r"serving from the CPU, as there is no GPU: \w", server.log())) == 1
