"""A stand-in for the Hugging Face hub, on loopback: just the routes that a download uses."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.downloaded = []
        self.failing = None
        self.revisions, self.tokens, self.drop_once = {}, {}, set()  # tokens: what each gated repository wants

    def publish(self, name, folder, **extra):
        files = {path.name: path.read_bytes() for path in folder.iterdir()} | extra
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.repositories[name] = self.revisions[commit] = commit, files
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = r"(/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?"
        api, name, verb, revision, file = re.fullmatch(route, urlparse(self.path).path).groups()
        if name not in self.server.repositories:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if self.server.failing and re.search(self.server.failing, self.path):
            return self.answer(400, b"", {})  # a 5xx would be retried for a minute
        if revision not in (None, "main", *self.server.revisions):
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit, files = (
            self.server.repositories[name] if revision in (None, "main") else self.server.revisions[revision]
        )
        token = self.server.tokens.get(name)
        if token and not api and self.headers["Authorization"] != f"Bearer {token}":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if api:
            listing = [
                {
                    "type": "file",
                    "path": path,
                    "rfilename": path,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                | {"blobId": hashlib.sha1(data).hexdigest()}
                for path, data in files.items()
            ]
            body = listing if verb == "tree" else {"id": name, "sha": commit, "siblings": listing}
            return self.answer(200, json.dumps(body).encode(), {})
        if file not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = files[file]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}
        if self.command == "GET":
            self.server.downloaded.append(file)
            if file in self.server.drop_once:
                self.server.drop_once.remove(file)
                return self.answer(200, data, headers, sent=len(data) // 2)
        if self.headers["Range"]:
            start = int(re.search(r"\d+", self.headers["Range"])[0])
            return self.answer(
                206, data[start:], headers | {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
            )
        return self.answer(200, data, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers, sent=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *arguments):
        pass
