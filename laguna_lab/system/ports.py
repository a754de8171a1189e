"""Who listens on a port of this machine."""

from contextlib import suppress

import psutil


def is_own_port(port: int) -> bool:
    """Does a process of this user listen at 127.0.0.1 on `port`? Any user of the machine could have taken it."""
    user = psutil.Process().username()
    for process in psutil.process_iter():  # one by one, since macOS shows the whole list of sockets only to root
        with suppress(psutil.Error):
            for each in process.net_connections("tcp4") if process.username() == user else ():
                if each.status == psutil.CONN_LISTEN and each.laddr in (("127.0.0.1", port), ("0.0.0.0", port)):
                    return True
    return False
