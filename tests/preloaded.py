"""A server process that is forked after its imports, which take most of a start. Tests of start-up use `Server`."""

import multiprocessing
import os
import sys
from contextlib import suppress

import psutil

from tests.harness import Server, until
lazy from splice.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [__name__, "splice.cli", "splice.server.process", "splice.server.assembly", "alembic.command", "typer._adapters"]
)


def _run_command(arguments, environment, log_file):
    os.environ.clear()
    os.environ.update(environment)
    with log_file.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    multiprocessing.process._parent_process = None  # the server would take itself for a secondary worker
    sys.argv = ["splice", *arguments]
    main()


class ForkedCommand:
    """The part of `subprocess.Popen` that the harness uses."""

    def __init__(self, arguments, environment, log_file):
        self._process = _CONTEXT.Process(target=_run_command, args=(arguments, environment, log_file))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.poll() is not None, f"process {self.pid} did not exit within {timeout} s"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class PreloadedServer(Server):
    def launch(self):
        self.log.touch()
        self.process = ForkedCommand(self.arguments, self.environment, self.log)
        return self

    def pause(self):
        process = psutil.Process(self.process.pid)
        process.suspend()
        until(lambda: process.status() == psutil.STATUS_STOPPED)
