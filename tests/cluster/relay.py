"""A TCP relay that can lose one message, as a network does at the worst moment."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port, self._trap, self.sprung = self._listener.getsockname()[1], None, threading.Event()

    def lose(self, what, after, then=b"", meanwhile=lambda: None):
        """At the first message with `then` on a connection that has sent `after`, lose the "request" or the "reply".

        The connection is cut, or with "everything" stays open and silent.
        """
        self.sprung.clear()
        self._trap = what, after, then, meanwhile

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                with suppress(OSError):
                    server, doomed = socket.create_connection(("127.0.0.1", self._port)), []
                    for pump in (self._up, self._down):
                        threading.Thread(target=pump, args=(client, server, doomed), daemon=True).start()

    def _up(self, client, server, doomed):
        armed = False
        with suppress(OSError):
            while data := client.recv(65536):
                if (trap := self._trap) and (armed := armed or trap[1] in data) and trap[2] in data:
                    self._trap, armed = None, False
                    doomed.append(trap[3])
                    if trap[0] == "everything":
                        self.sprung.set()
                        return
                    if trap[0] == "request":
                        break
                server.sendall(data)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def _down(self, client, server, doomed):
        with client, server, suppress(OSError):
            with suppress(OSError):
                while (data := server.recv(65536)) and not doomed:
                    client.sendall(data)
            if doomed:
                doomed[0]()
                self.sprung.set()
            client.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
