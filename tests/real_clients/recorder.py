"""A proxy that writes down what a client sends, for tests/server/test_recorded_clients.py."""

import contextlib
import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

RECORDED = Path(__file__).with_name("recorded")


def shape(value):
    """JSON data without its texts and numbers, and without repetitions in its lists."""
    if isinstance(value, dict):
        return frozenset((key, shape(each)) for key, each in value.items())
    if isinstance(value, list):
        return ("list", frozenset(map(shape, value)))
    return value if isinstance(value, bool) else type(value)


@contextlib.contextmanager
def recording(name, url):
    """Yields a base URL that leads to `url`. If the block succeeds, recorded/NAME.jsonl is saved.

    It has the first request of each shape.
    """
    requests = {}

    class Relay(BaseHTTPRequestHandler):
        def relay(self):
            data = self.rfile.read(int(self.headers.get("content-length", 0)))
            request = {"path": self.path, "body": json.loads(data) if data else None}
            with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as server:
                server.request(self.command, self.path, data, dict(self.headers))
                response = server.getresponse()
                if response.status == 200:  # the check itself fails on a refusal
                    requests.setdefault((self.path, shape(request)), request)
                self.send_response_only(response.status)
                self.send_header("content-type", response.getheader("content-type"))
                self.end_headers()
                while part := response.read1():  # closing the connection ends the body
                    self.wfile.write(part)

        do_GET = do_POST = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}/v1"
        finally:
            proxy.shutdown()
    RECORDED.mkdir(exist_ok=True)
    lines = [json.dumps(request) + "\n" for request in requests.values()]
    (RECORDED / f"{name}.jsonl").write_text("".join(lines))
