"""Running upstream Placement and the OpenStack clients, from the environment that make sets up."""

import os
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.harness import free_port, until

HERE = Path(__file__).parent
BIN = HERE.parents[1] / ".peers/placement/bin"
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("OS_")}
ENVIRONMENT |= {"PATH": f"{BIN}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}


def run(*command):
    return subprocess.run(list(map(str, command)), env=ENVIRONMENT, cwd=HERE, capture_output=True, text=True)


@contextmanager
def upstream(folder, **settings):
    """Yield its URL. The settings are those of upstream.sh."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    folder.mkdir(parents=True, exist_ok=True)

    def answers():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(OSError):
            return urllib.request.urlopen(url).status == 200

    with (folder / "log").open("w") as log:
        command = [HERE / "upstream.sh", str(port), folder]
        with subprocess.Popen(command, env=ENVIRONMENT | settings, stdout=log, stderr=log) as process:
            try:
                until(answers, pause=0.2)
                yield url
            finally:
                process.terminate()
