"""The agent as a process: its log, its signals, and telling systemd when guests may start."""

import contextlib
import logging
import os
import signal
import socket
import threading
from pathlib import Path

from splice.agent.config import Config
from splice.agent.loop import Agent
from splice.agent.machine import Linux
from splice.model.errors import Invalid
from splice.transport import find_url, locate, state_home


def serve(config: Config) -> None:
    url = find_url(",".join(config.url) if isinstance(config.url, tuple) else config.url)

    def token() -> str | None:
        if not config.token_file:
            return locate(url)[1]
        try:
            return Path(config.token_file).expanduser().read_text("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise Invalid(f"This host must enrol, and `token_file` cannot be read: {error}.") from None

    folder = config.state or os.environ.get("STATE_DIRECTORY") or state_home() / "agent"
    agent = Agent(config, Linux(), Path(folder).expanduser(), url, token)
    if not (config.selectors or config.libvirt):
        logging.warning("No device is selected. `splice discover` prints a configuration to start from.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_announce, args=(agent,), daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):  # every step can be repeated, so any moment will do
        agent.run()


def _announce(agent: Agent) -> None:
    agent.restored.wait()
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
    agent.reported.wait()
    logging.info("%s has reported to the server.", agent.name)
