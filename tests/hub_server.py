"""Enough of the Hub's HTTP interface, on loopback, for the real client to upload and download small models."""

import base64
import contextlib
import hashlib
import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path, repositories = urlsplit(self.path).path, self.server.repositories
        if file := re.fullmatch(r"/(\w+/\w+)/resolve/\w+/(.+)", path):
            if (content := repositories.get(file[1], {}).get(file[2])) is not None:
                return self.reply(content, ETag=hashlib.sha256(content).hexdigest(), X_Repo_Commit=COMMIT)
        elif tree := re.fullmatch(r"/api/models/(\w+/\w+)/tree/\w+", path):
            files = repositories[tree[1]].items()
            return self.reply(
                [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files]
            )
        elif info := re.fullmatch(r"/api/models/(\w+/\w+)(/revision/\w+)?", path):
            files = [{"rfilename": name} for name in repositories[info[1]]]
            return self.reply({"id": info[1], "sha": COMMIT, "siblings": files})
        return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)

    do_HEAD = do_GET

    def do_POST(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            self.server.repositories.setdefault(name, {})
            return self.reply({"url": f"{self.server.address}/{name}"})
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return self.reply({"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in files]})
        if commit := re.fullmatch(r"/api/models/(\w+/\w+)/commit/main", path):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.server.repositories[commit[1]][line["value"]["path"]] = base64.b64decode(
                        line["value"]["content"]
                    )
            return self.reply({"commitUrl": f"{self.server.address}/{commit[1]}/commit/{COMMIT}", "commitOid": COMMIT})
        return self.reply({}, 200 if path == "/api/validate-yaml" else 404)


def client_environment(address, folder):
    """For a new process that must reach only the stand-in, and none of the user's token or cache."""
    switches = {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    hub = {"HF_ENDPOINT": address, "HF_HOME": str(folder / "home"), "HF_TOKEN": "stand-in", "NO_PROXY": "127.0.0.1"}
    return switches | hub | {"PYTHONPATH": os.pathsep.join(sys.path)}


@contextlib.contextmanager
def stand_in_hub():
    """Gives its address, and each repository's files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.address, server.repositories = f"http://127.0.0.1:{server.server_port}", {}
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.address, server.repositories
        finally:
            server.shutdown()
