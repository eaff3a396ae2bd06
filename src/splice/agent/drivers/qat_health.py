"""Whether a QuickAssist physical function that has its host driver is running."""

from splice.agent.machine import Machine, read_attribute
from splice.agent.scan import Function

_DEFAULT_HEARTBEAT_INTERVAL_MS = 500


def find_health_error(machine: Machine, card: Function) -> str | None:
    """Uses `qat/state`, which the 4xxx family has, and the heartbeat in debugfs. At least one must be readable."""
    state = read_attribute(machine, state_path := f"{card.path}/qat/state")
    if state not in ("", "up"):
        return f"The QAT device {card.address} is {state}. Start it with `echo up > {state_path}`."
    directory = f"/sys/kernel/debug/qat_{card.kernel_driver}_{card.address}/heartbeat"

    def read_value(name: str) -> str:
        """Empty without debugfs or under kernel lockdown. The driver appends a NUL to each value."""
        return machine.read(f"{directory}/{name}").decode(errors="replace").strip("\0\n ")

    sent_count, failed_count, status = map(read_value, ("queries_sent", "queries_failed", "status"))
    if not status and not state:
        return (
            f"Cannot tell whether the QAT device {card.address} is running: {directory}/status is unreadable. "
            "Mount debugfs, and run the agent as root on Linux 6.6 or later."
        )
    if status in ("", "0"):
        return None
    if read_value("queries_failed") == failed_count:
        # No query was sent: the device is stopped or restarting, or the last query was less than one interval ago.
        interval_ms = read_value("config")
        machine.pause(1.1 * (int(interval_ms) if interval_ms.isdecimal() else _DEFAULT_HEARTBEAT_INTERVAL_MS) / 1000)
        was_queried = read_value("status") == "0" or read_value("queries_sent") != sent_count  # maybe by another reader
        if not was_queried:
            return f"The QAT device {card.address} is stopped or restarting. Check the kernel's log."
        if read_value("queries_failed") == failed_count:
            return None
    return f"The firmware of {card.address} has no heartbeat. Check the kernel's log."
