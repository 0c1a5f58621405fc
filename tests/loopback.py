"""Servers on loopback: stand-ins that a function scripts, and real processes."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def stand_in(answer):
    """`answer(path, body, headers)` returns a status and JSON data, or an iterator of bytes; then any headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply, *headers = answer(self.path, json.loads(body or "null"), self.headers)
            with suppress(OSError):
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                for chunk in reply if hasattr(reply, "__next__") else [json.dumps(reply).encode()]:
                    self.wfile.write(chunk)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def running(program, *arguments, **options):
    """A program of this environment, which is killed at the end of the block."""
    command = [Path(sys.executable).with_name(program), *arguments]
    with subprocess.Popen(list(map(str, command)), text=True, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()
