import os
import subprocess
import sys

from harness import ROOT
from wire import STUBS


def test_stock_stubs_run_a_job(server):
    command = [sys.executable, ROOT / "deploy/python_client.py", server.address]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": STUBS}, text=True)
    assert output == "[[2.5 5.5]]\n"
