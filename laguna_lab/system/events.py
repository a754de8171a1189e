"""A way to wake a thread that runs no Python. Only Linux has this one."""

import os
import sys

HAS_EVENTS = sys.platform == "linux" and sys.maxsize > 2**32


class EventFd:
    """A count of signals with a file descriptor, which native code can wait on and signal too."""

    def __init__(self, one_at_a_time: bool) -> None:
        """A wait takes one signal, so that each wakes another thread; or else all that have come."""
        self.descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_SEMAPHORE * one_at_a_time)

    def signal(self) -> None:
        os.eventfd_write(self.descriptor, 1)

    def wait(self) -> None:
        os.read(self.descriptor, 8)  # unlike os.eventfd_read, this goes on waiting after a signal's handler has run

    def close(self) -> None:
        os.close(self.descriptor)
