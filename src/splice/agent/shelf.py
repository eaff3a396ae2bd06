"""The bitstreams that a host has downloaded. They bring its regions back after a reboot, even with the server away."""

import hashlib
import os
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from splice.agent.machine import Fault
from splice.protocol import Load

SPARE = 8  # files kept that nothing needs now


class Shelf:
    def __init__(
        self,
        folder: Path,
        download: Callable[[str, Callable[[bytes], object]], None],
        needed: Callable[[], Collection[str | None]],
    ) -> None:
        self._folder, self._download, self._needed = folder, download, needed
        self._locks: dict[str, threading.Lock] = {}

    def get(self, load: Load) -> Path:
        """A file that has the right checksum now."""
        file = self._folder / load.sha256
        with self._locks.setdefault(load.sha256, threading.Lock()):
            if not (file.exists() and _digest(file) == load.sha256):
                self._make_room()
                with open(file, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as content:
                    self._download(load.id, content.write)
                if (found := _digest(file)) != load.sha256:
                    file.unlink()
                    raise Fault(f"Bitstream {load.id} arrived with checksum {found}, not {load.sha256}.")
            file.touch()
        return file

    def _make_room(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with self._locks.setdefault("", threading.Lock()):
            spare = {file for file in self._folder.iterdir() if file.name not in self._needed()}
            for file in sorted(spare, key=os.path.getmtime)[:-SPARE]:
                file.unlink()


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
