"""Passes connections on to a server, and keeps what the server sends back."""

import re
import select
import socket
import threading
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit


class Wiretap(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), Relay)
        self.port, self.replies = urlsplit(url).port, []
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def statuses(self):
        return {int(status) for reply in self.replies for status in re.findall(rb"HTTP/1\.1 (\d{3}) ", reply)}

    def handle_error(self, *_):
        """An agent exits with its connections open."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        print(*(reply[-1000:] for reply in self.replies), sep="\n")


class Relay(BaseRequestHandler):
    def handle(self):
        replies = bytearray()
        self.server.replies.append(replies)
        with socket.create_connection(("127.0.0.1", self.server.port)) as server:
            other = {server: self.request, self.request: server}
            while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                if source is server:
                    replies += data
                other[source].sendall(data)
