"""Real Keystone, Glance, Neutron, Nova, Placement and Cyborg on 127.0.0.1, ports 15000 to 15999.

`python -m tests.openstack.stack up|down` leaves them running between test runs. All state is in .peers/openstack.
"""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from string import Template

import psutil
import pymysql

from tests.harness import until
from tests.openstack.cloud import CYBORG, KEYSTONE, PLACEMENT, Cloud

HERE = Path(__file__).parent
HOME = HERE.parents[1] / ".peers/openstack"
VENV, DATA = HOME / "venv", HOME / "data"
DATABASE = "mysql+pymysql://os:pw@127.0.0.1:15306"
HOSTS = ("cn1", "cn2")
COMPUTES = tuple(f"nova-compute-{host}" for host in HOSTS)
NOVA = ("nova-api", "nova-conductor", "nova-scheduler", *COMPUTES)
CYBORGS = ("cyborg-api", "cyborg-conductor", *(f"cyborg-agent-{host}" for host in HOSTS))
SYSTEM = ("/usr/sbin/mariadbd", "/usr/bin/mariadb-install-db", "/usr/bin/memcached", "/usr/lib/rabbitmq/bin")

_LOGIN = f"""auth_type = password
auth_url = {KEYSTONE}
username = nova
password = pw
project_name = service
user_domain_id = default
project_domain_id = default
region_name = RegionOne"""
_AUTHTOKEN = f"""[keystone_authtoken]
{_LOGIN}
www_authenticate_uri = {KEYSTONE}
interface = public
memcached_servers = 127.0.0.1:15211
service_token_roles_required = true
[oslo_concurrency]
lock_path = {DATA}/lock"""


def conf(name, host="ctl", **more):
    """Write a configuration file from its template, and return the option that names it."""
    path = DATA / f"{name}-{host}.conf"
    places = {"data": DATA, "venv": VENV, "database": DATABASE, "keystone": KEYSTONE, "host": host}
    shared = {"broker": "rabbit://guest:guest@127.0.0.1:15672/", "login": _LOGIN, "authtoken": _AUTHTOKEN}
    text = Template((HERE / f"conf/{name}.conf").read_text()).substitute(places | shared | more)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return ["--config-file", str(path)]


def _wsgi(module, port, options=(), **environment):
    server = ["gunicorn", "--no-control-socket", "-k", "gthread", "--threads", "8", "-t", "300", "--keep-alive", "300"]
    command = [*server, "--pythonpath", HERE / "peer", "-b", f"127.0.0.1:{port}", "wsgi:application"]
    return command, environment | {"STACK_MODULE": module, "STACK_ARGV": json.dumps([module, *options])}, port


def _services():
    """By name: the command, its environment, and the port that shows it to be up."""
    nova, neutron = conf("nova") + conf("nova-databases"), conf("neutron")
    erlang = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none"
    rabbit = {
        "HOME": DATA,
        "ERL_EPMD_PORT": 15369,
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "RABBITMQ_NODENAME": "stack@localhost",
        "RABBITMQ_DIST_PORT": 15673,
        "RABBITMQ_CONFIG_FILE": conf("rabbit")[1],
        "RABBITMQ_CONF_ENV_FILE": os.devnull,
        "RABBITMQ_MNESIA_BASE": DATA / "rabbit",
        "RABBITMQ_LOG_BASE": DATA,
        "RABBITMQ_ENABLED_PLUGINS_FILE": DATA / "rabbit.plugins",
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": erlang,
    }
    mariadb = ["/usr/sbin/mariadbd", *_mariadb_options(), "--socket=socket", "--bind-address=127.0.0.1", "--port=15306"]
    mariadb += ["--max-connections=500", "--character-set-server=utf8mb3", f"--init-file={DATA}/databases.sql"]
    shutil.copy(conf("glance")[1], DATA / "glance-api.conf")
    shutil.copy(conf("placement")[1], DATA / "placement.conf")
    nova_files = ";".join([f"{VENV}/etc/nova/api-paste.ini", *nova[1::2]])
    neutron_files = {"OS_NEUTRON_CONFIG_DIR": DATA, "OS_NEUTRON_CONFIG_FILES": neutron[1]}
    return {
        "mariadb": (mariadb, {}, 15306),
        "memcached": (["memcached", "-u", getpass.getuser(), "-l", "127.0.0.1", "-p", "15211", "-U", "0"], {}, 15211),
        "epmd": (["epmd", "-address", "127.0.0.1", "-port", "15369"], {}, 15369),
        "rabbit": (["/usr/lib/rabbitmq/bin/rabbitmq-server"], rabbit, 15672),
        "keystone": _wsgi("keystone.wsgi.api", 15000, OS_KEYSTONE_CONFIG_FILES=conf("keystone")[1]),
        "placement": _wsgi("placement.wsgi.api", 15778, OS_PLACEMENT_CONFIG_DIR=DATA),
        "glance": _wsgi("glance.wsgi.api", 15292, OS_GLANCE_CONFIG_DIR=DATA),
        "neutron": _wsgi("neutron.wsgi.api", 15696, neutron, **neutron_files),
        "nova-api": _wsgi("nova.wsgi.osapi_compute", 15774, OS_NOVA_CONFIG_FILES=nova_files),
        "nova-conductor": (["nova-conductor", *nova], {}, None),
        "nova-scheduler": (["nova-scheduler", *nova], {}, None),
        "nova-scheduler-advised": (["nova-scheduler", *nova, *conf("advice")], {}, None),
        "cyborg-api": _wsgi("cyborg.wsgi.api", 15666, conf("cyborg")),
        "cyborg-conductor": (["cyborg-conductor", *conf("cyborg")], {}, None),
        **{f"nova-compute-{host}": (["nova-compute", *conf("nova", host)], {}, None) for host in HOSTS},
        **{f"cyborg-agent-{host}": (["cyborg-agent", *conf("cyborg", host)], {}, None) for host in HOSTS},
    }


def _mariadb_options():
    return ["--no-defaults", f"--user={getpass.getuser()}", f"--datadir={DATA}/mysql", "--skip-name-resolve"]


def environment(**more):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OS_")}
    ours = {"PATH": f"{VENV}/bin:{os.environ['PATH']}", "no_proxy": "127.0.0.1,localhost"}
    return inherited | ours | {name: str(value) for name, value in more.items()}


def run(*command, check=True, **more):
    """Run one of the services' own commands to its end."""
    done = subprocess.run(command, env=environment(**more), cwd=DATA, capture_output=True, text=True, timeout=900)
    assert not (check and done.returncode), f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done


def nova_manage(*arguments, check=True):
    return run("nova-manage", *conf("nova"), *conf("nova-databases"), *arguments, check=check)


def log(name):
    return DATA / f"{name}.log"


def process(name):
    """A service that is running. The time of birth tells it from a later process with its id."""
    with suppress(FileNotFoundError, psutil.NoSuchProcess):
        pid, born = json.loads((DATA / f"{name}.pid").read_text())
        found = psutil.Process(pid)
        if abs(found.create_time() - born) < 2 and found.status() != psutil.STATUS_ZOMBIE:
            return found
    return None


def start(*names, wait=True):
    services = _services()
    for name in names:
        command, variables, port = services[name]
        if not process(name):
            assert not (port and _listens(port)), f"{name} needs port {port}, which something else is using"
            with log(name).open("a") as output:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                pid = psutil.Popen(command, env=environment(**variables), cwd=DATA, start_new_session=True, **streams)
            (DATA / f"{name}.pid").write_text(json.dumps([pid.pid, pid.create_time()]))
    for name in names if wait else ():
        if port := services[name][2]:
            until(lambda name=name, port=port: _listens(port) or _ended(name), 300, 0.1)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _ended(name):
    assert process(name), log(name).read_text()[-3000:]


def stop(*names):
    for name in names:
        if found := process(name):
            family = [found, *found.children(recursive=True)]
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            until(lambda family=family: not any(map(_lives, family)))


def _lives(each):
    with suppress(psutil.NoSuchProcess):
        return each.status() != psutil.STATUS_ZOMBIE


@contextmanager
def paused(*names):
    """The services stay connected, and answer nothing."""
    groups = [process(name).pid for name in names]
    for group in groups:
        os.killpg(group, signal.SIGSTOP)
    try:
        yield
    finally:
        for group in groups:
            os.killpg(group, signal.SIGCONT)


@contextmanager
def advised():
    """With Splice's filter and weigher in the scheduler."""
    stop("nova-scheduler")
    start("nova-scheduler-advised")
    try:
        yield
    finally:
        stop("nova-scheduler-advised")
        start("nova-scheduler")


def restart_nova(*names):
    """Nova reads the catalog when it starts. Returns at each compute's next heartbeat, when it is ready for work."""

    def heartbeats():
        return dict(sql("select concat(`binary`, '-', host), report_count from nova.services where deleted = 0"))

    names = names or NOVA
    stop(*names)
    before = heartbeats()
    start(*names)
    for name in set(names) & set(COMPUTES):
        until(lambda name=name: heartbeats().get(name, 0) > before.get(name, 0) or _ended(name), 300, 0.2)
    if sql("select 1 from nova.compute_nodes where mapped = 0 and deleted = 0"):
        nova_manage("cell_v2", "discover_hosts")


def _connect():
    return pymysql.connect(host="127.0.0.1", port=15306, user="os", password="pw", autocommit=True)


def sql(statement, *values):
    with _connect() as connection:
        cursor = connection.cursor()
        cursor.execute(statement, values)
        return cursor.fetchall()


def switch(accelerator, placement):
    """What an operator does: change the two catalog entries, and restart Nova."""
    Cloud().set_endpoints(accelerator=accelerator, placement=placement)
    with socket.create_connection(("127.0.0.1", 15211)) as memcached:  # validated tokens are cached with a catalog
        memcached.sendall(b"flush_all\r\n")
        assert memcached.recv(16) == b"OK\r\n"
    restart_nova()


def empty_upstream():
    """Stop Cyborg, and have it and Placement forget all hardware and whatever holds it."""
    stop(*CYBORGS)
    tables = "select table_schema, table_name from information_schema.tables where table_schema in %s"
    kept = ("alembic_version", "traits", "resource_classes")
    emptied = [
        f"delete from {schema}.{name}" for schema, name in sql(tables, ("placement", "cyborg")) if name not in kept
    ]
    with _connect() as connection:
        for statement in ("set foreign_key_checks = 0", *emptied):
            connection.cursor().execute(statement)


def use_upstream():
    """Cyborg 17 and Placement 16, with the fake device on each host."""
    if not (DATA / "cyborg.synced").exists():
        run("cyborg-dbsync", *conf("cyborg"), "upgrade")
        (DATA / "cyborg.synced").touch()
    start("placement", *CYBORGS[:2])
    switch(CYBORG, PLACEMENT)
    cloud = Cloud()
    for host in HOSTS:  # if two agents create the trait at once, Cyborg deletes the loser's device
        start(f"cyborg-agent-{host}")
        until(lambda host=host: "CUSTOM_FAKE_DEVICE" in (cloud.part(f"{host}_FakeDevice", "traits") or ()), 300, 0.5)


def packages():
    return next(VENV.glob("lib/python3*/site-packages"))


def install():
    if missing := [path for path in SYSTEM if not Path(path).exists()]:
        names = "mariadb-server-core mariadb-client-core memcached rabbitmq-server"
        sys.exit(f"{missing[0]} is missing. On Debian: apt-get install --no-install-recommends {names}")
    if not (VENV / "ready").exists():
        sys.exit(f"The OpenStack services are not installed in {VENV}. Run `make .peers/openstack/venv/ready`.")
    shutil.copy(HERE / "peer/recording.py", packages() / "nova/virt")
    # To work out a default for `my_ip`, this module would point a socket at an outside address.
    module, pin = (
        packages() / "oslo_utils/netutils.py",
        '\nget_my_ipv4, get_my_ipv6 = lambda: "127.0.0.1", lambda: "::1"\n',
    )
    if pin not in (source := module.read_text()):
        module.unlink()  # it may be a hard link into an installer's cache
        module.write_text(source + pin)


def _sync_keystone():
    manage = ["keystone-manage", *conf("keystone")]
    run(*manage, "db_sync")
    for keys in ("fernet", "credential"):
        run(*manage, f"{keys}_setup", "--keystone-user", str(os.getuid()), "--keystone-group", str(os.getgid()))
    where = ["--bootstrap-region-id", "RegionOne", "--bootstrap-public-url", KEYSTONE]
    run(*manage, "bootstrap", "--bootstrap-password", "pw", *where)
    start("keystone")
    Cloud().create_accounts()


def _sync_nova():
    for step in ("api_db sync", "cell_v2 map_cell0", "cell_v2 create_cell --name cell1", "db sync"):
        nova_manage(*step.split())


def _sync_neutron():
    run("neutron-db-manage", *conf("neutron"), "upgrade", "heads")
    # No agent of Neutron's runs. These rows make its stock drivers agree to bind ports on our hosts.
    agents = {
        "NIC Switch agent": {"device_mappings": {"physnet1": ["eth9"], "vlan3": ["eth8"]}},
        "Open vSwitch agent": {"bridge_mappings": {"physnet1": "br9"}, "tunnel_types": []},
    }
    columns = "id, agent_type, `binary`, topic, host, admin_state_up, created_at, started_at, heartbeat_timestamp"
    values = "uuid(), %s, '', '', %s, 1, now(), now(), now()"
    insert = f"insert into neutron.agents ({columns}, configurations) values ({values}, %s)"
    for host in HOSTS:
        for kind, settings in agents.items():
            sql(insert, kind, host, json.dumps(settings))


def _sync_others():
    run("glance-manage", *conf("glance"), "db_sync")
    run("placement-manage", *conf("placement"), "db", "sync")


@contextmanager
def running():
    """The stack, which is taken down afterwards unless it was up already."""
    if process("keystone") and (DATA / "ready").exists():
        yield
        return
    try:
        up()
        yield
    finally:
        down()


def up():
    """Everything but Nova, Placement and Cyborg, from empty databases."""
    install()
    down()
    shutil.rmtree(DATA, ignore_errors=True)
    for host in HOSTS:
        (DATA / host / "instances").mkdir(parents=True)
    names = ("keystone", "placement", "glance", "neutron", "nova_api", "nova_cell0", "nova", "cyborg")
    statements = [f"create database if not exists {name};" for name in names]
    statements.append("grant all on *.* to os@'127.0.0.1' identified by 'pw';")
    (DATA / "databases.sql").write_text("\n".join(statements))
    (DATA / "rabbit.plugins").write_text("[].")
    run("mariadb-install-db", *_mariadb_options(), "--skip-test-db")
    start("epmd", "memcached", "mariadb")
    start("rabbit", wait=False)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda step: step(), (_sync_neutron, _sync_keystone, _sync_nova, _sync_others)))
    start("rabbit", "glance", "neutron")
    Cloud().create_fixtures()
    (DATA / "ready").touch()


def down():
    stop(*(path.stem for path in DATA.glob("*.pid")))


if __name__ == "__main__":
    {"up": up, "down": down}[sys.argv[1]]()
