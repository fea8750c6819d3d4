#!/usr/bin/env python3
"""Runs gpu-timer with these arguments, on the bundle's libraries. --helpfull lists its flags.

time_programs.py --off=none/timing/all 'x @ w.T with x=f16[64, 4096]; w=f16[4096, 4096]'
"""

import os
import sys

from bundle import command_for

if __name__ == "__main__":
    command = command_for("gpu-timer", *sys.argv[1:])
    os.execv(command[0], command)
