"""Several equal servers on one database."""

import secrets
from contextlib import ExitStack, contextmanager

from splice.client import Client
from tests.cluster.databases import Galera
from tests.harness import Server


class Servers(list):
    """`url` names them all, and `token` is the admin token of each."""

    def __init__(self, folder, database, name, count, *options, config=None):
        url, self.token = database.create(name), secrets.token_urlsafe()
        for number in range(count):
            own = database.url(name, number) if isinstance(database, Galera) else url
            self.append(server := Server(folder / f"server-{number}", "--database", own, *options, config=config))
            server.state.mkdir(0o700)
            (server.state / "admin-token").write_text(self.token)
        self.url = ",".join(server.url for server in self)
        self.admin = Client(self.url, self.token)


@contextmanager
def servers(folder, database, name="splice", count=3, *options, config=None):
    """On Galera each writes through another node. They start at the same moment."""
    group = Servers(folder, database, name, count, *options, config=config)
    with ExitStack() as stack:
        for server in group:
            stack.push(server.launch())
        for server in group:
            server.wait()
        yield group
