"""A Hugging Face hub that has one model, behind a gate."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME, COMMIT, TOKEN = "gated/tiny", "c0ffee" * 6 + "0000", "hf_only_the_hub_may_see_this"


@contextlib.contextmanager
def gated_hub(folder, host="127.0.0.1"):
    """Yields its URL, and a list that gains the address of each client that downloads the weights."""
    files, downloaders = {path.name: path.read_bytes() for path in folder.iterdir()}, []
    digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
    tree = [{"type": "file", "path": name, "size": len(data), "oid": digests[name]} for name, data in files.items()]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, name = 200, {"X-Repo-Commit": COMMIT}, self.path.rpartition("/")[2]
            if "/resolve/" not in self.path:
                body = json.dumps(tree if "/tree/" in self.path else {"id": NAME, "sha": COMMIT}).encode()
            elif self.headers["Authorization"] != f"Bearer {TOKEN}":
                status, headers, body = 401, {"X-Error-Code": "GatedRepo"}, b""
            else:
                headers["ETag"], body = digests[name], files[name]
                downloaders.extend(self.client_address[:1] * (self.command == "GET" and name == "model.safetensors"))
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}", downloaders
        finally:
            server.shutdown()
