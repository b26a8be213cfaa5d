"""An S3 server on loopback, with one empty bucket. It prints its port."""

import logging
import threading

from moto.server import create_backend_app
from werkzeug.serving import make_server

app = create_backend_app("s3")
request_lock = threading.Lock()


def serve_serially(environ, start_response):
    """Handle one request at a time. A conditional write is atomic in S3, but not in moto."""
    with request_lock:
        return list(app(environ, start_response))


logging.getLogger("werkzeug").setLevel(logging.ERROR)
assert app.test_client().put("/tables").status_code == 200
server = make_server("127.0.0.1", 0, serve_serially, threaded=True)
print(server.port, flush=True)
server.serve_forever()
