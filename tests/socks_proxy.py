"""A SOCKS5 proxy (RFC 1928) on loopback, with no authentication. It connects only to the ports that it is given."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

CONNECT_TO_LOOPBACK = bytes([5, 1, 0, 1, 127, 0, 0, 1])  # version, command, reserved, IPv4, address; a port follows
NO_AUTHENTICATION, CONNECTED = bytes([5, 0]), bytes([5, 0, 0, 1, 0, 0, 0, 0, 0, 0])


class Handler(StreamRequestHandler):
    def handle(self):
        _, methods = self.rfile.read(2)
        self.rfile.read(methods)
        self.wfile.write(NO_AUTHENTICATION)
        request, port = self.rfile.read(len(CONNECT_TO_LOOPBACK)), int.from_bytes(self.rfile.read(2))
        if request != CONNECT_TO_LOOPBACK or port not in self.server.ports:
            return
        with socket.create_connection(("127.0.0.1", port)) as target, suppress(ConnectionError):
            self.server.connections.append(port)
            self.wfile.write(CONNECTED)
            other_end = {self.connection: target, target: self.connection}
            while True:
                ready = select.select(list(other_end), [], [])[0][0]
                if not (data := ready.recv(1 << 16)):
                    return
                other_end[ready].sendall(data)


@contextmanager
def socks_proxy(*ports):
    """Its `connections` list the port of each one that it has made."""
    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads, proxy.ports, proxy.connections = True, ports, []
        proxy.port = proxy.server_address[1]
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
