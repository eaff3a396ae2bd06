"""Debian's PostgreSQL, MariaDB and Galera, on loopback and in folders of their own.

with Galera() as galera:                  # or PostgreSQL(), MariaDB(), KINDS[name]()
    url = galera.create("splice")         # for --database
    galera.nodes[0].kill()                # each node has start, stop, kill, pause and resume
"""

import hashlib
import os
import pwd
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import psycopg
import pymysql
import pytest

from tests.harness import DATABASES, free_port, until


class Node:
    """One database server. With a folder, its data outlives it."""

    account = ""  # as which root runs it

    def __init__(self, folder=None):
        self.keep, self.folder = bool(folder), Path(folder or tempfile.mkdtemp(prefix="splice-database-"))
        self.data, self.log = self.folder / "data", self.folder / "log"
        self.port, self.process, self.nodes = free_port(), None, [self]
        self.folder.mkdir(parents=True, exist_ok=True)
        self._as = {}
        if os.geteuid() == 0:
            account = pwd.getpwnam(self.account)
            self._as = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
            os.chown(self.folder, account.pw_uid, account.pw_gid)

    def _spawn(self, *command):
        with self.log.open("a") as log:
            return subprocess.Popen(list(map(str, command)), cwd=self.folder, stdout=log, stderr=log, **self._as)

    def _run(self, *command):
        assert self._spawn(*command).wait() == 0, self.log.read_text()

    def start(self, *options):
        if not self.data.exists():
            self._initialize()
        self.process = self._spawn(*self._command(), *options)
        until(self._answers, timeout=180, pause=0.05)
        return self

    def _answers(self):
        assert self.running, self.log.read_text()[-4000:]
        with suppress(psycopg.Error, pymysql.Error):
            return self.ready()

    def ready(self):
        return self.sql("SELECT 1")

    @property
    def running(self):
        return bool(self.process) and self.process.poll() is None

    def sql(self, statement, database=None):
        with closing(self.connect(database)) as connection, connection.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def _signal_all(self, number):
        parent = psutil.Process(self.process.pid)
        parent.suspend()  # so that it forks no more
        family = [*parent.children(recursive=True), parent]
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.send_signal(number)
        return family

    def pause(self):
        self._signal_all(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)  # for all its threads

    def resume(self):
        self._signal_all(signal.SIGCONT)

    def kill(self):
        if self.running:
            family = self._signal_all(signal.SIGKILL)
            self.process.wait()
            until(lambda: not any(map(_alive, family)))

    def stop(self):
        self.process.send_signal(self.shutdown)
        self.process.wait(120)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        if self.running:
            self.resume()
            self.stop()
        if not self.keep:
            shutil.rmtree(self.folder)


def _alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


class PostgreSQL(Node):
    account, shutdown, package = "postgres", signal.SIGINT, "postgresql"
    program = max(Path("/usr/lib/postgresql").glob("*/bin/postgres"), default=Path("/usr/lib/postgresql/postgres"))

    def _initialize(self):
        self._run(self.program.with_name("initdb"), "-Atrust", "-Upostgres", "-EUTF8", "--locale=C", "-N", self.data)

    def _command(self):
        return [self.program, "-D", self.data, "-p", self.port, "-h", "127.0.0.1", "-k", ""]

    def copy(self, other):
        source = "-h127.0.0.1", f"-p{other.port}", "-Upostgres"
        self._run(self.program.with_name("pg_basebackup"), *source, "--checkpoint=fast", "--no-sync", "-D", self.data)

    def connect(self, database=None):
        return psycopg.connect(f"{self.url(database or 'postgres')}?connect_timeout=10", autocommit=True)

    def url(self, name):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def create(self, name):
        """The URL of a database, which is made if it is not there."""
        with suppress(psycopg.errors.DuplicateDatabase):
            self.sql(f"CREATE DATABASE {name}")
        return self.url(name)


class PgBouncer(Node):
    """A connection pooler in front of `upstream`. `settings` are those of pgbouncer.ini."""

    account, shutdown, package = "postgres", signal.SIGTERM, "pgbouncer"
    program = Path("/usr/sbin/pgbouncer")
    connect, url = PostgreSQL.connect, PostgreSQL.url

    def __init__(self, upstream, **settings):
        super().__init__()
        self.upstream, self.settings = upstream, settings

    def _initialize(self):
        settings = {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": "", "auth_type": "any"}
        lines = ["[databases]", f"* = host=127.0.0.1 port={self.upstream.port} user=postgres", "[pgbouncer]"]
        self.data.write_text(
            "\n".join(lines + [f"{key} = {value}" for key, value in (settings | self.settings).items()])
        )

    def _command(self):
        return [self.program, self.data]


class MariaDB(Node):
    account, shutdown, package = "mysql", signal.SIGTERM, "mariadb-server"
    program = Path("/usr/sbin/mariadbd")

    def _settings(self):
        """The character set is Debian's default, which ignores case and accents."""
        return [
            *("--no-defaults", f"--datadir={self.data}", "--innodb-log-file-size=32M"),
            *("--character-set-server=utf8mb4", "--collation-server=utf8mb4_general_ci"),
        ]

    def _initialize(self):
        self._run("mariadb-install-db", *self._settings(), "--auth-root-authentication-method=normal", "--skip-test-db")

    def _command(self):
        where = [f"--port={self.port}", "--bind-address=127.0.0.1", "--socket=socket", "--skip-name-resolve"]
        return [self.program, *self._settings(), *where]

    def connect(self, database=None):
        where = {"host": "127.0.0.1", "port": self.port, "user": "root", "database": database}
        return pymysql.connect(**where, autocommit=True, read_timeout=30)

    def url(self, name):
        return f"mariadb://root@127.0.0.1:{self.port}/{name}"

    def create(self, name):
        self.sql(f"CREATE DATABASE IF NOT EXISTS {name}")
        return self.url(name)


class GaleraNode(MariaDB):
    def __init__(self, cluster):
        super().__init__()
        self.cluster, self.group_port, self.ist_port, self.sst_port = cluster, free_port(), free_port(), free_port()

    def _command(self):
        group = ",".join(f"127.0.0.1:{node.group_port}" for node in self.cluster.nodes)
        provider = (
            f"gmcast.listen_addr=tcp://127.0.0.1:{self.group_port};"
            f"ist.recv_addr=127.0.0.1:{self.ist_port};gcache.size=64M"
        )
        return [
            *super()._command(),
            *("--wsrep-on", "--binlog-format=ROW", "--innodb-autoinc-lock-mode=2"),
            f"--wsrep-provider={Galera.program}",
            f"--wsrep-provider-options={provider}",
            f"--wsrep-cluster-address=gcomm://{group}",
            f"--wsrep-node-name=node-{self.port}",
            f"--wsrep-node-address=127.0.0.1:{self.group_port}",
            f"--wsrep-sst-receive-address=127.0.0.1:{self.sst_port}",
        ]

    def start(self, *options):
        """Join the others. After a kill, find out first how far it had come, as galera_recovery does."""
        if self.process and self.process.returncode:
            self._run(*self._command(), "--wsrep-recover")
            position = self.log.read_text().rpartition("Recovered position: ")[2].split()[0]
            options = (*options, f"--wsrep-start-position={position}")
        return super().start(*options)

    def ready(self):
        return self.sql("SHOW STATUS LIKE 'wsrep_local_state_comment'")[0][1] == "Synced"


class Galera:
    """Three nodes. Two must stay alive, and `stop` is the only way down for all."""

    package, program = "galera-4", Path("/usr/lib/galera/libgalera_smm.so")

    def __init__(self):
        self.nodes = [GaleraNode(self) for _ in range(3)]

    def start(self):
        first, *others = self.nodes
        if not first.data.exists():
            first.start("--wsrep-new-cluster").stop()
            for node in others:  # they then need no state transfer
                node._run("cp", "-r", "--sparse=always", first.data, node.data)
        first.start("--wsrep-new-cluster")
        for node in others:
            node.start()
        return self

    def stop(self):
        for node in reversed(self.nodes):
            node.stop()

    def sql(self, statement, database=None):
        return next(node for node in self.nodes if node.running).sql(statement, database)

    def url(self, name, first=0):
        """Every node's, starting with one. Servers that start with different nodes write through them at once."""
        return ",".join(node.url(name) for node in self.nodes[first % 3 :] + self.nodes[: first % 3])

    def create(self, name):
        self.sql(f"CREATE DATABASE IF NOT EXISTS {name}")
        for node in self.nodes:
            until(lambda node=node: not node.running or node.sql(f"SHOW DATABASES LIKE '{name}'"))
        return self.url(name)

    __enter__ = Node.__enter__

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
            node.__exit__()


KINDS = {"postgresql": PostgreSQL, "mariadb": MariaDB, "galera": Galera}


def start_database(kind, *arguments, **settings):
    """Return a context manager that runs a `kind`. Outside CI, skip the test if its package is not installed."""
    if not (kind.program.exists() or os.environ.get("CI")):
        pytest.skip(f"needs Debian's {kind.package}")
    return kind(*arguments, **settings)


def for_folder(folder):
    """The database of a state folder, on the nodes that `pytest --database` has started."""
    urls, name = os.environ[DATABASES].split(","), "s" + hashlib.sha256(os.fsencode(folder)).hexdigest()[:20]
    kind, port = urlsplit(urls[0]).scheme, urlsplit(urls[0]).port
    node = object.__new__(KINDS[kind])
    node.port = port
    node.create(name)
    random.shuffle(urls)
    return ",".join(url + name for url in urls)


if __name__ == "__main__":
    print(for_folder(sys.argv[1]))
