"""Timeouts for kernel calls that can block without limit, such as unbinding a driver whose device is open."""

import errno
import posixpath
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future

DEFAULT_TIMEOUT = 60
# In seconds, by sysfs attribute. Linux polls a function for 60 s after each reset method, and probes VFs one by one.
_WRITE_TIMEOUTS = frozendict({"reset": 180, "sriov_numvfs": 300})


def get_write_timeout(path: str) -> float:
    return _WRITE_TIMEOUTS.get(posixpath.basename(path), DEFAULT_TIMEOUT)


class BlockingCalls:
    """Runs each call in a thread, and records those that outlast their timeout until they return.

    Such a call cannot be cancelled: it holds the device's lock, and takes effect whenever the kernel completes it.
    """

    def __init__(self) -> None:
        self._blocked: dict[threading.Thread, tuple[Collection[str], str]] = {}

    def find_blocked(self, device: str) -> str | None:
        """The error of a call on `device` that has timed out and has not returned yet."""
        for thread, (devices, error) in self._blocked.copy().items():
            if not thread.is_alive():
                self._blocked.pop(thread, None)
            elif device in devices:
                return error
        return None

    def run_call[T](self, call: Callable[[], T], description: str, devices: Collection[str], timeout: float) -> T:
        """Raises `TimeoutError` after `timeout` seconds, or at once if a call on one of `devices` is still blocked."""
        if error := next(filter(None, map(self.find_blocked, devices)), None):
            raise TimeoutError(errno.ETIMEDOUT, error)
        result = Future[T]()

        def store_result() -> None:
            try:
                result.set_result(call())
            except Exception as failure:
                result.set_exception(failure)

        thread = threading.Thread(target=store_result, name=description, daemon=True)
        thread.start()
        thread.join(timeout)
        if result.done():
            return result.result()
        error = (
            f"{description} is still blocked in the kernel after {timeout:g} s. "
            "Stop the process that has the device open (the kernel's log may name it), or reboot the host."
        )
        self._blocked[thread] = devices, error
        raise TimeoutError(errno.ETIMEDOUT, error)
