"""The server's settings. The command line overrides the file."""

import ipaddress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from splice.model.errors import Invalid
from splice.model.settings import describe, parse_settings
from splice.openstack.settings import Endpoint, Keystone, Nova, Placement
from splice.store.connection import sqlite_url
from splice.transport import state_home


class Config(Struct, forbid_unknown_fields=True, frozen=True):
    listen: str = "127.0.0.1:7470"
    state: str | None = None
    database: str | tuple[str, ...] | None = None
    tls_certificate: str | None = None
    tls_key: str | None = None
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    auth: Literal["token", "keystone", "headers"] = "token"
    policy: str | None = None
    only: Literal["placement", "accelerator"] | None = None
    cors_origins: tuple[str, ...] = ()
    silent_after: Annotated[float, Meta(ge=1)] = 60.0  # seconds without a heartbeat before a host is not offered
    confirm_after: Annotated[float, Meta(ge=1, le=10**9)] = 86400.0  # seconds until a resize or move is confirmed
    scheduling: Literal["pack", "spread"] = "pack"
    log_format: Literal["text", "json"] = "text"
    log_requests: Literal["all", "changes", "failures"] = "changes"
    history_days: Annotated[int, Meta(ge=2, le=36500)] = 400
    keystone: Keystone | None = None
    nova: Nova = Nova()
    neutron: Endpoint = Endpoint()
    placement: Placement = Placement()

    @property
    def folder(self) -> Path:
        return Path(self.state).expanduser().absolute() if self.state else state_home() / "server"

    @property
    def database_url(self) -> str:
        given = ",".join(self.database) if isinstance(self.database, tuple) else self.database
        return given or sqlite_url(self.folder / "splice.db")

    @property
    def address(self) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]:
        host, _, port = self.listen.rpartition(":")
        try:
            if 0 < int(port) < 65536:
                return ipaddress.ip_address(host.strip("[]").replace("localhost", "127.0.0.1")), int(port)
        except ValueError:
            pass
        raise Invalid(f"listen: {self.listen!r} is not an IP address and a port. Use the form 127.0.0.1:7470.")

    @property
    def local_url(self) -> str:
        """How a client on this machine reaches the server."""
        (host, port), scheme = self.address, "https" if self.tls_certificate else "http"
        if host.version == 6:
            return f"{scheme}://[{'::1' if host.is_unspecified else host}]:{port}"
        return f"{scheme}://{'127.0.0.1' if host.is_unspecified else host}:{port}"


def load(file: Path | None, options: dict[str, Any]) -> Config:
    config = Config()
    if file:
        try:
            config = parse_settings(file.read_bytes(), Config, str(file))
        except OSError as error:
            raise Invalid(f"Cannot read {file}: {error.strerror}.") from None
    given = {name: value for name, value in options.items() if value is not None}
    try:
        config = msgspec.convert(msgspec.to_builtins(config) | given, Config)
    except msgspec.ValidationError as error:
        raise Invalid(describe(error, Config)) from None
    if not config.address[0].is_loopback and config.auth == "headers":
        raise Invalid("auth: `headers` believes every caller, so it is only for loopback. Listen on 127.0.0.1.")
    if bool(config.tls_certificate) != bool(config.tls_key):
        raise Invalid("TLS needs both tls_certificate and tls_key. If one file holds the two, name it twice.")
    if config.auth == "keystone" and not config.keystone:
        raise Invalid("auth: `keystone` needs a [keystone] table with auth_url, username and password. Add --config.")
    if config.keystone and config.auth != "keystone":
        raise Invalid('The [keystone] table is used only with auth = "keystone". Add that, or remove the table.')
    return config
