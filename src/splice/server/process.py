"""Starting and stopping the server's processes."""

import asyncio
import hashlib
import logging
import multiprocessing
import os
import re
import resource
import signal
import socket
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import uvloop

from splice.model.errors import Invalid, Unavailable
from splice.server import admin, database_target, http, logs, monitoring
from splice.server.assembly import Worker
from splice.server.config import Config
from splice.transport import LocalServer, local_server_file

log = logging.getLogger(__name__)


def serve(config: Config) -> None:
    """Serve until SIGINT or SIGTERM. This process is the first worker; the others end with it, however it ends."""
    _prepare_process(config)
    _listen(config, shared=False).close()  # or else a second server would take half of the first one's requests
    fingerprint, token_file = _fingerprint(config), config.folder / "admin-token"
    with _using_state():
        config.folder.mkdir(0o700, parents=True, exist_ok=True)
        monitoring.start_afresh(config)
        worker = Worker(config)

    async def run() -> None:
        with _using_state():
            await admin.install(worker.state, token_file)
            database_target.record_target(config)
        with suppress(OSError):  # a service account may have no home; its clients then need SPLICE_URL and a token
            local_server_file().parent.mkdir(parents=True, exist_ok=True)
            local = LocalServer(config.local_url, str(token_file), fingerprint)
            admin.write_whole(local_server_file(), msgspec.json.encode(local))
        stop = asyncio.Event()
        others = [asyncio.create_task(_keep_other(config, stop)) for _ in range(config.workers - 1)]
        log.info("Serving at %s. The admin token is in %s.", config.local_url, token_file)
        log.info("The database is %s.", worker.store.database.name)
        await _run(worker, stop)
        for other in others:
            other.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        _exit()

    uvloop.run(run())


async def _keep_other(config: Config, stop: asyncio.Event) -> None:
    """Run another worker, and another whenever that one dies."""
    loop = asyncio.get_running_loop()
    while True:
        process, ended = (
            multiprocessing.get_context("spawn").Process(target=_serve_as_other, args=(config,)),
            asyncio.Event(),
        )
        process.start()
        loop.add_reader(process.sentinel, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(process.sentinel)
            process.terminate()
            process.join()
        await asyncio.sleep(1)
        if stop.is_set():  # Ctrl-C reaches every worker
            return
        log.error("Worker %s ended with status %s. Starting another.", process.pid, process.exitcode)


def _serve_as_other(config: Config) -> None:
    async def run() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        asyncio.get_running_loop().add_reader(parent.sentinel, _exit)
        await _run(Worker(config), asyncio.Event())
        _exit()

    _prepare_process(config)
    uvloop.run(run())


async def _run(worker: Worker, stop: asyncio.Event) -> None:
    """Workers share the port through SO_REUSEPORT."""
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    chores = worker.start_chores(multiprocessing.parent_process() is None)
    listener = _listen(worker.config, shared=True)
    serving = asyncio.create_task(http.serve(worker.app(), listener, _tls(worker.config), stop))
    serving.add_done_callback(lambda _: stop.set())
    log.info("Worker %d is ready.", os.getpid())
    await stop.wait()
    worker.liveness.close()
    await serving
    for chore in chores:
        chore.cancel()
    with suppress(TimeoutError, Unavailable):
        await asyncio.wait_for(worker.lease.release(), 1)
    worker.store.database.close()


def _exit() -> None:
    """Skip the interpreter's shutdown, which would wait for a hung service. All that matters is committed."""
    sys.stderr.flush()
    os._exit(0)


def _prepare_process(config: Config) -> None:
    logs.configure(config.log_format, config.log_requests)
    os.umask(0o077)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _listen(config: Config, shared: bool) -> socket.socket:
    host, port = config.address
    family = socket.AF_INET6 if host.version == 6 else socket.AF_INET
    both = host.version == 6 and socket.has_dualstack_ipv6()
    try:
        return socket.create_server((str(host), port), family=family, reuse_port=shared, dualstack_ipv6=both)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise Invalid(f"listen: cannot use {config.listen}: {reason}. Choose another with --listen.") from None


def _tls(config: Config) -> ssl.SSLContext | None:
    if not (certificate := _path(config.tls_certificate)):
        return None

    def password() -> NoReturn:
        raise ValueError("the key is encrypted")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(certificate, _path(config.tls_key), password)
    except (OSError, ValueError) as error:
        why = getattr(error, "reason", None) or getattr(error, "strerror", None) or error
        raise Invalid(
            f"Cannot serve TLS with {certificate} and {config.tls_key}: {why}. "
            "They must be a PEM chain and its key, without a password."
        ) from None
    return context


def _fingerprint(config: Config) -> str | None:
    """The certificate's, by which commands on this machine know the server whatever names it has."""
    if not (_tls(config) and (certificate := _path(config.tls_certificate))):
        return None
    [own, *_] = re.findall(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", certificate.read_text("latin-1"), re.DOTALL)
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(own)).hexdigest()


def _path(name: str | None) -> Path | None:
    return Path(name).expanduser() if name else None


@contextmanager
def _using_state() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Invalid(f"state: cannot use {error.filename}: {error.strerror}. Choose another with --state.") from None
