"""Just enough of Docker's daemon to learn what the real client asks of it."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import UnixStreamServer


@contextlib.contextmanager
def stand_in_daemon(socket_path):
    """Gives the list of containers that were asked for. Each is refused."""
    containers = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response_only(200)
            self.send_header("Api-Version", "1.45")
            self.end_headers()

        def do_POST(self):
            containers.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(501)
            self.end_headers()

    with UnixStreamServer(str(socket_path), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield containers
        finally:
            server.shutdown()
