"""splice serve"""

import gc
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

app = typer.Typer()


@app.command()
def serve(
    listen: Annotated[str | None, Option(metavar="HOST:PORT", help="[default: 127.0.0.1:7470]")] = None,
    state: Annotated[str | None, Option(metavar="DIR", help="For the database and the admin token.")] = None,
    database: Annotated[str | None, Option(metavar="URL", help="[default: SQLite in the state folder]")] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="These settings and more, in TOML.")] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Processes. [default: 1]")] = None,
    tls_certificate: Annotated[str | None, Option(metavar="FILE", help="Serve HTTPS with this PEM chain.")] = None,
    tls_key: Annotated[str | None, Option(metavar="FILE", help="Its private key.")] = None,
    auth: Annotated[str | None, Option(metavar="token|keystone|headers", help="[default: token]")] = None,
    policy: Annotated[str | None, Option(metavar="FILE", help="A policy.yaml that overrides rules.")] = None,
    only: Annotated[str | None, Option(metavar="placement|accelerator", help="Serve this API alone, at /.")] = None,
) -> None:
    """Run the server."""
    options = {name: value for name, value in locals().items() if name != "config"}
    from splice.server.config import load

    settings = load(config, options)
    gc.disable()  # until the state is loaded
    from splice.server.process import serve

    serve(settings)
