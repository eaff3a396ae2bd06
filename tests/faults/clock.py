"""Run a module with a wall clock that another process can step. The machine's clock is not changed.

Usage: python -m tests.faults.clock OFFSET_FILE MODULE [ARGUMENT...]
"""

import os
import runpy
import sys
import time
from pathlib import Path

ZERO_OFFSET = 10**9  # the file's modification time holds the offset, because that changes atomically


def build_command(offset_file, module, *arguments):
    if not offset_file.exists():
        offset_file.touch()
        set_offset(offset_file, 0)
    return [sys.executable, "-m", "tests.faults.clock", offset_file, module, *arguments]


def set_offset(offset_file, seconds):
    os.utime(offset_file, (ZERO_OFFSET + seconds,) * 2)


def main():
    offset_file, get_real_time = Path(sys.argv.pop(1)), time.time
    time.time = lambda: get_real_time() + (offset_file.stat().st_mtime - ZERO_OFFSET)
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
