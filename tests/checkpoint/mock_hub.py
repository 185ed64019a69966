"""A Hugging Face hub on loopback, which serves folders and notes what it was asked for."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.downloads = []  # (repository, file) for each file that was served whole
        self.gated = {}  # the reason for refusing a repository's files
        self.serves_ranges = True
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, repository, folder, branch="main"):
        files = [path for path in folder.rglob("*") if path.is_file()]
        commit = hashlib.sha1(f"{repository} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        self.refs[repository, branch] = self.refs[repository, commit] = commit
        return commit

    def weights_served(self):
        return sorted(name for _, name in self.downloads if name.endswith((".safetensors", ".bin")))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = urlparse(self.path).path, self.server
        if api := _API.fullmatch(path):
            repository, what, revision = api.groups()
        elif file := _FILE.fullmatch(path):
            (repository, revision, name), what = file.groups(), "file"
        else:
            return self._refuse(404, "EntryNotFound", "No such route")
        if (repository, "main") not in hub.refs:
            return self._refuse(404, "RepoNotFound", "Repository not found")
        if not (commit := hub.refs.get((repository, unquote(revision or "main")))):
            return self._refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        files = hub.commits[commit]
        if what == "file":
            return self._serve_file(repository, commit, unquote(name))
        if what == "tree":
            body = [
                {"type": "file", "path": name, "size": len(data), "oid": _tag(data)}
                for name, data in files.items()
            ]
        else:
            body = {"id": repository, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        self._send(200, json.dumps(body).encode())

    do_HEAD = do_GET

    def _serve_file(self, repository, commit, name):
        hub = self.server
        if repository in hub.gated:
            return self._refuse(403, *hub.gated[repository])
        if (data := hub.commits[commit].get(name)) is None:
            return self._refuse(404, "EntryNotFound", "Entry not found")
        headers = {"ETag": f'"{_tag(data)}"', "X-Repo-Commit": commit}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and hub.serves_ranges:
            start, stop = int(wanted[1]), min(int(wanted[2]) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            return self._send(206, data[start:stop], headers)
        if self.command == "GET" and not wanted:
            hub.downloads.append((repository, name))
        self._send(200, data, headers)

    def _refuse(self, status, code, message):
        self._send(status, b"", {"X-Error-Code": code, "X-Error-Message": message})

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _tag(data):
    return hashlib.sha1(data).hexdigest()
