"""A process of simulated hosts under real agents. It writes down all that guests do to the hardware.

Usage: python -m tests.faults.rack FOLDER URLS TOKEN_FILE BUG HOST...
Its record names each card by the address that the card had at first, whatever address it has now.
It reads commands as lines of JSON, [NUMBER, VERB, HOST, ARGUMENT...], and answers each with its number.
"""

import json
import logging
import os
import shutil
import sys
import threading
import time
import traceback
from pathlib import Path

from msgspec.structs import replace

from splice.sim.fleet import Fleet
from tests.faults import planted
from tests.faults.checker import replace_bus

SPEC = Path(__file__).with_name("host.toml")


class Witness:
    """Plays each guest of a host: it reads every part that it opens, leaves its mark, and reads again on closing."""

    def __init__(self, host, record):
        self.host, self.kernel, self._record = host, host.kernel, record
        self._held, self._open = set(), set()
        self._buses, self._original_buses = {}, {}  # each is the other's inverse
        self._definitions = {}  # by guest: its parts, and their original addresses at the time that it named them
        self._restored_mdevs, self._unknown_mdevs = set(), set()
        self.booted = threading.Event()
        self.booted.set()
        notify, start, reboot = self.kernel.changed.notify_all, self.kernel.start_guest, self.kernel.reboot

        def start_guest(name, parts, defined):
            try:
                start(name, parts, defined)
            except OSError as error:
                self.note("refused", guest=name, parts=parts, error=error.strerror)
                raise

        def power_cycle():
            self.note("reboot")
            self._open = set()
            reboot()

        self.kernel.changed.notify_all = lambda: (self._look(), notify())
        self.kernel.start_guest, self.kernel.reboot = start_guest, power_cycle
        host.set(reset_seconds=0.03, bind_seconds=0.02)  # so that faults fall in the middle of an agent's work

    def note(self, event, **facts):
        line = json.dumps({"time": time.monotonic(), "host": self.host.name, "event": event, **facts})
        os.write(self._record, f"{line}\n".encode())

    def _read(self, part):
        return self.host.read(part) if part in self.kernel.functions or part in self.kernel.mdevs else None

    def _identify_parts(self, name, guest):
        """A stopped guest holds the cards that it was defined with. Once it runs, it has those at its addresses."""
        if guest.running or self._definitions.get(name, (None,))[0] != guest.parts:
            return guest.parts, [replace_bus(part, self._original_buses) for part in guest.parts]
        return self._definitions[name]

    def _look(self):
        guests = self.kernel.guests
        self._definitions = {name: self._identify_parts(name, guest) for name, guest in guests.items()}
        held = {(name, part) for name, (_, parts) in self._definitions.items() for part in parts}
        opened = {(name, part) for name, part in held if guests[name].running}
        for name, part in self._open - opened:
            self.note("close", guest=name, part=part, found=self._read(replace_bus(part, self._buses)))
        for name, part in self._held - held:
            self.note("drop", guest=name, part=part)
        for name, part in held - self._held:
            self.note("hold", guest=name, part=part)
        for name, part in opened - self._open:
            self.note("open", guest=name, part=part, found=self._read(address := replace_bus(part, self._buses)))
            self.host.write(address, f"<data of {name}>")
        self._held, self._open = held, opened

    # Commands.

    def start_guest(self, guest, parts, defined):
        self.booted.wait()
        with self.kernel.changed:
            try:
                self.kernel.start_guest(guest, tuple(parts), defined)
            except OSError:
                return
            self.kernel.changed.notify_all()

    def end_guest(self, guest, released):
        """A real agent looks every 10 s. A simulated one is woken instead, if it is waiting for this."""
        with self.host.changing() if released else self.kernel.changed:
            self.kernel.guests.pop(guest, None)
            self.kernel.changed.notify_all()

    def kill_agent(self):
        self.host.stop()

    def start_agent(self):
        self.host.start(wait=False)

    def reboot(self):
        """Guests start only once the agent has told systemd that bound units are back."""
        self.booted.clear()
        self.host.reboot(wait=False)
        self.host._running[0].restored.wait()
        self.booted.set()

    def lose_state(self):
        self.host.stop()
        self.note("state lost")
        shutil.rmtree(self.host.folder)
        self._unknown_mdevs |= self._restored_mdevs & self.kernel.mdevs.keys()

    def leave_unmanaged_data(self, original_address):
        with self.kernel.changed:
            if not any(part == original_address for _, part in self._held):
                self.note("unmanaged data", part=original_address)
                self.host.write(replace_bus(original_address, self._buses), "<data of an unmanaged guest>")

    def note_restore(self):
        self._restored_mdevs = set(self.kernel.mdevs)

    def remove_unknown_mdevs(self):
        """The operator removes an mdev that the server forgot in a restore, and then the agent with its state."""
        with self.host.changing():
            for name in self._unknown_mdevs & self.kernel.mdevs.keys():
                self.kernel.remove_mdev(name)

    def enrol_again(self, timeout):
        self.host.start(wait=False)
        self.host.wait(timeout)

    def renumber_cards(self, buses, timeout):
        """Reboot with each card on the bus that `buses` gives for its original one. Serials and drives' data stay."""
        self.host.stop()
        with self.kernel.changed:
            self.kernel.reboot()
            self.kernel.changed.notify_all()
            cards = list(self.kernel.functions.values())
            for card in cards:
                self.kernel.unplug(card.address)
            for card in cards:
                address = replace_bus(replace_bus(card.address, self._original_buses), buses)
                self.kernel.plug(replace(card.card, address=address, serial=card.serial))
                self.kernel.functions[address].drive = card.drive
                self.host.set(address, reset_seconds=card.reset_seconds, bind_seconds=card.bind_seconds)
            self._buses, self._original_buses = buses, {bus: original for original, bus in buses.items()}
            self.note("renumbered", original_buses=self._original_buses)
        self.reboot()
        self.host.wait(timeout)
        self.note("reported")

    def remove_domain(self, name):
        """As an operator does with virsh, for a domain that a restore has made the server forget."""
        with self.host.changing():
            if self.host.domains.pop(name, None):
                self.note("removed", guest=name)
                del self.kernel.guests[name]

    def break_card(self, original_address, broken):
        self.note("broken" if broken else "repaired", part=original_address)
        address = replace_bus(original_address, self._buses)
        self.host.set(address, **{"erase_fails" if self.host.function(address).drive else "reset_fails": broken})

    def describe(self, event):
        with self.kernel.changed:
            functions = self.kernel.functions
            self.note(
                event,
                parents={address: each.parent.address for address, each in functions.items() if each.parent},
                drives=[address for address, each in functions.items() if each.drive],
                contents={part: self._read(part) for part in functions},
                mdevs=list(self.kernel.mdevs),
                guests=sorted({*self.kernel.guests, *self.host.domains}),
                agent=self.host.failure and str(self.host.failure),
            )


def main(folder, urls, token_file, bug, *names):
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    planted.plant(bug)
    record = os.open(Path(folder) / "hardware.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    fleet = Fleet(urls, Path(token_file).read_text().strip(), Path(folder) / "hosts", SPEC, names)
    witnesses = {host.name: Witness(host, record) for host in fleet}
    fleet.start(600)

    def obey(number, verb, host, *arguments):
        try:
            getattr(witnesses[host], verb)(*arguments)
        except Exception:
            traceback.print_exc()
        os.write(1, f"{number}\n".encode())

    for line in sys.stdin:
        threading.Thread(target=obey, args=json.loads(line), daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
