"""Three servers, their database and racks of hosts, on loopback, and each thing that can be made to happen to them."""

import asyncio
import itertools
import json
import random
import secrets
import signal
import sqlite3
import subprocess
import time
from collections import defaultdict
from contextlib import closing, suppress

from tests.faults import clock
from tests.faults.checker import replace_bus
from tests.faults.gate import StartGate
from tests.faults.wire import Wire
from tests.harness import Server, until

SILENT_AFTER = 12  # seconds, so that hosts fall silent and come back within a fault
RACK = 25  # hosts in a process
CARDS = ["0000:11:00.0", "0000:13:00.0", "0000:41:00.0"]  # those that are made to fail
GPUS = ["0000:11:00.0", "0000:12:00.0", "0000:13:00.0"]
DRIVES = ["0000:41:00.0", "0000:42:00.0"]
FAULTS = {  # by how often each comes
    "kill_server": 5,
    "pause_server": 5,
    "restart_server": 2,
    "kill_all_servers": 1,
    "cut_server_commits": 3,
    "kill_agents": 5,
    "pause_rack": 3,
    "reboot_hosts": 2,
    "break_cards": 2,
    "kill_database": 2,
    "pause_database": 2,
    "restart_database": 1,
    "restore_backup": 1,  # from here on, they are methods of StateFaults
    "lose_agent_state": 2,
    "renumber_cards": 2,
    "step_server_clock": 2,
    "step_agent_clocks": 2,
    "step_all_clocks": 1,
}
# These never overlap each other: when the server and an agent both forget, nobody knows what a unit has been through.
FORGETTING_FAULTS = ("restore_backup", "lose_agent_state", "renumber_cards")
NEED_A_SERVER = ("kill_database", "restart_database", "cut_server_commits")  # so SQLite has none of these


class Node(Server):
    """A server with a bug planted, or none. It is started again if it gives up, as systemd would do."""

    def __init__(self, folder, database, token, bug):
        super().__init__(folder, "--database", database, config=f"silent_after = {SILENT_AFTER}")
        self.token, self.bug = token, bug
        self.state.mkdir()
        (self.state / "admin-token").write_text(token)

    async def up(self):
        wire = Wire(self.port, self.token)
        while (await wire.call("GET", "/healthz", timeout=5))[0] in (None, 0):
            if not self.process or self.process.poll() is not None:
                with self.log.open("a") as log:
                    command = clock.build_command(
                        self.folder / "clock", "tests.faults.planted", self.bug, *self.arguments
                    )
                    self.process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
            await asyncio.sleep(0.1)
        wire.close()


class Rack:
    def __init__(self, folder, hosts):
        self.folder, self.hosts, self.log = folder, hosts, folder / "agents.log"
        self.process, self._asked, self._numbers = None, {}, itertools.count()
        self.gate = StartGate()

    async def start(self, urls, token_file, bug):
        self.folder.mkdir()
        arguments = self.folder, urls, token_file, bug, *self.hosts
        command = clock.build_command(self.folder / "clock", "tests.faults.rack", *arguments)
        with self.log.open("a") as log:
            self.process = await asyncio.create_subprocess_exec(
                *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        self._listening = asyncio.create_task(self._listen())

    async def _listen(self):
        async for line in self.process.stdout:
            self._asked.pop(int(line)).set_result(None)
        for future in self._asked.values():
            future.set_exception(RuntimeError(f"A rack has ended. See {self.log}."))

    async def ask(self, *command):
        self._asked[number := next(self._numbers)] = future = asyncio.get_running_loop().create_future()
        self.process.stdin.write(json.dumps([number, *command]).encode() + b"\n")
        await asyncio.shield(future)


class Site:
    """`database` is one of `tests.cluster.databases`, or None for one SQLite file."""

    def __init__(self, folder, database, hosts, bug="none", servers=3):
        self.folder, self.database, self.bug, self.token = folder, database, bug, secrets.token_urlsafe()
        self.database_url = database.create("splice") if database else f"sqlite:///{folder}/splice.db"
        urls = self.database_url.split(",")
        self.servers = [Node(folder / f"server-{n}", _turned(urls, n), self.token, bug) for n in range(servers)]
        names = [f"host-{n + 1}" for n in range(hosts)]
        count = max(2, -(-hosts // RACK))
        self.racks = [Rack(folder / f"rack-{n}", names[n::count]) for n in range(count)]
        self.repaired = set()  # (host, original address) of the cards that the operator has reason to clean
        self.buses = defaultdict(dict)  # for each host, each renumbered card's bus by its original bus
        self.rack_of = {name: self.racks[n % count] for n, name in enumerate(names)}

    async def __aenter__(self):
        try:
            await asyncio.wait_for(asyncio.gather(*(server.up() for server in self.servers)), 300)
            urls = ",".join(server.url for server in self.servers)
            for rack in self.racks:
                await rack.start(urls, self.servers[0].state / "admin-token", self.bug)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        for each in (*self.racks, *self.servers):
            with suppress(ProcessLookupError):
                each.process and each.process.kill()
        await asyncio.gather(*(rack.process.wait() for rack in self.racks if rack.process))

    def wires(self):
        return [Wire(server.port, self.token) for server in self.servers]

    def get_device_name(self, host, original_address):
        return f"{host}_{replace_bus(original_address, self.buses[host])}"

    async def ask_hosts(self, command, *arguments):
        await asyncio.gather(*(rack.ask(command, host, *arguments) for host, rack in self.rack_of.items()))

    def crashes(self):
        """Logs that show an exception which the product did not expect, and servers that ended unasked."""
        logs = [each.log for each in (*self.servers, *self.racks)]
        ended = [
            f"{server.folder.name} ended by itself" for server in self.servers if server.process.poll() is not None
        ]
        return ended + [f"{log} has a traceback" for log in logs if "Traceback" in log.read_text()]

    # Faults. Each lasts for about `seconds`, and is over when it returns.

    async def kill_server(self, number, seconds, how=signal.SIGKILL):
        await asyncio.to_thread(self.servers[number].stop, how)
        await asyncio.sleep(seconds)
        await self.servers[number].up()

    async def restart_server(self, number, seconds):
        await self.kill_server(number, 0, signal.SIGTERM)

    async def kill_all_servers(self, _, seconds):
        await asyncio.gather(*(self.kill_server(number, seconds / 4) for number in range(3)))

    async def pause_server(self, number, seconds):
        await _pause(self.servers[number].process, seconds)

    async def cut_server_commits(self, number, seconds):
        await _pause(self.servers[number].process, seconds, signal.SIGUSR1, signal.SIGUSR2)

    async def pause_rack(self, number, seconds):
        await _pause(self.racks[number].process, seconds)

    async def kill_agents(self, number, seconds):
        """Half of a rack's, so that some are in the middle of something."""
        rack = self.racks[number]
        await asyncio.gather(*(rack.ask("kill_agent", host) for host in rack.hosts[::2]))
        await asyncio.sleep(seconds)
        await asyncio.gather(*(rack.ask("start_agent", host) for host in rack.hosts[::2]))

    async def reboot_hosts(self, number, seconds):
        rack = self.racks[number]
        await asyncio.gather(*(rack.ask("reboot", host) for host in rack.hosts[1::2]))

    async def break_cards(self, number, seconds):
        """Cleaning fails for a while. Afterwards an operator has what was quarantined cleaned."""
        rack = self.racks[number]
        cards = list(zip(rack.hosts, itertools.cycle(CARDS)))
        for broken, pause in ((True, seconds), (False, 0)):
            await asyncio.gather(*(rack.ask("break_card", host, card, broken) for host, card in cards))
            await asyncio.sleep(pause)
        self.repaired |= set(cards)

    async def pause_database(self, number, seconds):
        if not self.database:
            return await asyncio.to_thread(self._lock_file, seconds)
        node = self.database.nodes[number]
        node.pause()
        await asyncio.sleep(seconds)
        node.resume()
        return await asyncio.to_thread(until, node._answers, 180, 0.2)

    def _lock_file(self, seconds):
        with closing(sqlite3.connect(self.folder / "splice.db", timeout=120)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            time.sleep(seconds)

    async def kill_database(self, number, seconds, how="kill"):
        await asyncio.to_thread(getattr(self.database.nodes[number], how))
        await asyncio.sleep(seconds)
        await asyncio.to_thread(self.database.nodes[number].start)

    async def restart_database(self, number, seconds):
        await self.kill_database(number, 0, "stop")

    def plan(self, seed, count, longest, only=None):
        """Faults as (name, target, seconds, what each must have to itself). Each kind comes once at first."""
        dice, nodes = random.Random(f"{seed}/faults"), len(self.database.nodes) if self.database else 1
        kinds = [name for name in only or FAULTS if self.database or name not in NEED_A_SERVER]
        weights = [FAULTS[name] for name in kinds]
        for name in (dice.sample(kinds, len(kinds)) + dice.choices(kinds, weights, k=count))[:count]:
            seconds = dice.uniform(0.2, min(5, longest)) if dice.random() < 0.92 else dice.uniform(0.3, 1) * longest
            exclusive = {"forgetting"} if name in FORGETTING_FAULTS else set()
            if name == "restore_backup":
                yield name, None, seconds, {"database", *exclusive}
            elif name == "step_server_clock":
                yield name, dice.randrange(3), seconds, {"server clocks"}
            elif name == "step_all_clocks":
                yield name, (number := dice.randrange(len(self.racks))), seconds, {"server clocks", f"rack {number}"}
            elif "database" in name:
                yield name, dice.randrange(nodes), seconds, {"database"}
            elif "server" in name:
                number = dice.randrange(3)
                yield name, number, seconds, {f"server {n}" for n in (range(3) if "all" in name else [number])}
            else:
                yield name, (number := dice.randrange(len(self.racks))), seconds, {f"rack {number}", *exclusive}


def _turned(urls, by):
    return ",".join(urls[by % len(urls) :] + urls[: by % len(urls)])


async def _pause(process, seconds, begin=signal.SIGSTOP, end=signal.SIGCONT):
    process.send_signal(begin)
    await asyncio.sleep(seconds)
    process.send_signal(end)
