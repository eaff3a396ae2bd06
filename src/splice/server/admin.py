"""The admin token in a server's state folder. Servers that share a database each have their own, or copies of one."""

import os
from itertools import count
from pathlib import Path

from splice.devices import tokens
from splice.devices.state import State
from splice.model.errors import Invalid
from splice.store.backup import sync_directory


def write_whole(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_directory(path.parent)


async def install(state: State, file: Path) -> None:
    """Make the file's secret valid, in place of the one that it held before. A missing or revoked one is made anew."""
    noted = file.with_name(f".{file.name}.digest")
    before = noted.read_text() if noted.exists() else ""
    secret = file.read_text("utf-8-sig", "replace").strip() if file.exists() else None
    if secret is None or (tokens.digest(secret) == before and not state.token_with_digest(before)):
        write_whole(file, f"{(secret := tokens.new_secret())}\n".encode())
    if len(secret) < 16 or not (secret.isascii() and secret.isprintable()):
        raise Invalid(f"{file} holds no usable token. Delete it to get a new one.")
    await state.store.write(_replace, state, before, secret)
    if tokens.digest(secret) != before:
        write_whole(noted, tokens.digest(secret).encode())


def _replace(tx: State, before: str, secret: str) -> None:
    if before != tokens.digest(secret) and (old := tx.token_with_digest(before)):
        tx.tokens.drop(old)
    if not tx.token_with_digest(tokens.digest(secret)):
        names = (f"admin-{number}".removesuffix("-1") for number in count(1))
        tokens.create(tx, next(name for name in names if not tx.tokens.get(name)), "admin", ["admin"], secret)
