"""Faults that make the server and the agents disagree about the past, the hardware or the time.

Each lasts for about `seconds`, includes what the manual asks of the operator, and is over when it returns.
"""

import asyncio
import random
import subprocess
import time
from contextlib import AsyncExitStack, suppress

from tests.faults import clock
from tests.faults.clients import Stuck
from tests.faults.site import DRIVES, GPUS, SILENT_AFTER
from tests.harness import SPLICE

# A card may get any bus of its group, all of which host.toml selects alike.
BUS_GROUPS = [["11", "12", "14"], ["21", "22"], ["31", "32"], ["41", "42", "43"]]
CLOCK_STEPS = [60, 3600, 2 * 86400]  # seconds


class StateFaults:
    def __init__(self, site, clients, seed):
        self._site, self._clients, self._rng = site, clients, random.Random(f"{seed}/state faults")

    async def restore_backup(self, _, seconds):
        """Clients work through the backup, for `seconds` after it, and through the restore."""
        site, clients = self._site, self._clients
        backup_file = site.folder / f"backup-{time.monotonic():.0f}.db"
        with clients.track_restore():
            backup_interval = await self._run_database_command("backup", backup_file)
            await asyncio.sleep(seconds)
            async with AsyncExitStack() as gates:
                for rack in site.racks:
                    await gates.enter_async_context(rack.gate.block_starts())
                restore_interval = await self._run_database_command("restore", backup_file, "--replace")
                self._allow_drive_cleaning(site.rack_of)
                for host in site.rack_of:
                    await self._wait_for_host_state(host, "up")
                await site.ask_hosts("note_restore")
                clients.note(backup=backup_interval, restore=restore_interval, reported=time.monotonic())
        backup_file.unlink()

    async def lose_agent_state(self, number, seconds):
        """Half of a rack's hosts lose their state directories, and enrol again after `splice host reset`.

        Their free cards are left with the data of a guest that only the lost state knew of.
        """
        rack = self._site.racks[number]

        async def lose_state(host):
            await rack.ask("lose_state", host)
            await asyncio.sleep(seconds)
            await self._clients.insist("POST", f"/v1/hosts/{host}/reset")
            for card in [*GPUS, *DRIVES]:  # the reset has withheld the host, so a free card stays free
                _, device = await self._clients.insist("GET", f"/v1/devices/{self._site.get_device_name(host, card)}")
                if device.get("units") == []:
                    await rack.ask("leave_unmanaged_data", host, card)
            self._allow_drive_cleaning([host])
            await rack.ask("enrol_again", host, self._clients.stuck_after)

        await asyncio.gather(*map(lose_state, rack.hosts[::2]))

    async def renumber_cards(self, number, seconds):
        """Half of a rack's hosts reboot, and find cards at other addresses. The first host's cards swap theirs."""
        rack = self._site.racks[number]

        async def renumber_host(host):
            buses, new_buses = self._site.buses[host], {}  # both by each card's original bus
            for group in BUS_GROUPS:
                current = [buses.get(bus, bus) for bus in group]
                if host == rack.hosts[0]:
                    current[:2] = current[1], current[0]
                else:
                    self._rng.shuffle(current)
                new_buses |= dict(zip(group, current, strict=True))
            await rack.ask("renumber_cards", host, new_buses, self._clients.stuck_after)
            buses.update(new_buses)
            self._allow_drive_cleaning([host])

        async with rack.gate.block_starts():
            await asyncio.gather(*map(renumber_host, rack.hosts[::2]))

    async def step_server_clock(self, number, seconds):
        await self._step_clocks([self._site.servers[number]], self._choose_step(), seconds)

    async def step_agent_clocks(self, number, seconds):
        first_step = self._choose_step()
        for step in (first_step, -first_step):
            await self._step_clocks([self._site.racks[number]], step, seconds / 2)

    async def step_all_clocks(self, number, seconds):
        """Every server's clock is ahead for some heartbeats. Then an agent dies, and must be found silent."""
        rack = self._site.racks[number]
        await self._step_clocks(self._site.servers, max(CLOCK_STEPS), max(seconds, SILENT_AFTER * 0.75))
        await rack.ask("kill_agent", rack.hosts[0])
        await self._wait_for_host_state(rack.hosts[0], "silent")
        await rack.ask("start_agent", rack.hosts[0])

    def _choose_step(self):
        return self._rng.choice(CLOCK_STEPS) * self._rng.choice([-1, 1])

    async def _step_clocks(self, processes, step, seconds):
        """The correction at the end is a step in the other direction."""
        start = time.monotonic()
        for offset, duration in ((step, seconds), (0, 0)):
            for process in processes:
                clock.set_offset(process.folder / "clock", offset)
            await asyncio.sleep(duration)
        if processes[0] in self._site.servers:
            self._clients.note(server_clock_step=step, start=start, end=time.monotonic())

    async def _wait_for_host_state(self, host, state):
        def has_state(status, view):
            return status == 200 and view["state"] == state

        with suppress(Stuck):  # it is in the history, where the checker finds it
            await self._clients.until(has_state, "GET", f"/v1/hosts/{host}")

    def _allow_drive_cleaning(self, hosts):
        """A drive for which nobody can vouch waits for the operator. No other card may."""
        self._site.repaired |= {(host, drive) for host in hosts for drive in DRIVES}

    async def _run_database_command(self, *arguments):
        """Return when it started and ended."""
        command = [*SPLICE, "database", *arguments, "--database", self._site.database_url]
        start = time.monotonic()
        result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return start, time.monotonic()
