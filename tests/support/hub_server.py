"""A stand-in for the Hugging Face hub and its Xet storage, on loopback: just the routes that a download uses."""

import hashlib
import json
import math
import re
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

CHUNK = 1 << 16
CHUNK_HEADER = 8
XET_TOKEN = "xet-sesame"


@dataclass
class Fault:
    """A response that takes the place of the right one, for requests whose method and path match a pattern."""

    pattern: str
    status: int
    headers: dict
    body: bytes
    times: float


class Hub(ThreadingHTTPServer):
    """Serves the repositories that a test publishes. With `xet`, their safetensors files come by Xet's protocol."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.xet = False
        self.heads = {}  # the newest commit of each repository
        self.commits = {}  # the files of each commit
        self.large_files = {}  # the name and bytes of each safetensors file, by its SHA-256
        self.tokens = {}  # what each gated repository wants
        self.faults = []
        self.drop_once = set()  # files whose next download ends half way
        self.on_request = lambda request: None
        self.requests = []  # as "METHOD /path"
        self.downloaded = []  # the names of files, by either protocol

    def publish(self, name, folder, extra=None):
        """Makes a commit of the folder's files, with those in `extra` added or replaced, and returns its hash."""
        files = {path.name: path.read_bytes() for path in folder.iterdir()} | (extra or {})
        listing = [listing_entry(file, data) for file, data in files.items()]
        commit = hashlib.sha1(repr(listing).encode()).hexdigest()
        self.heads[name] = commit
        self.commits[commit] = {entry["rfilename"]: (entry, files[entry["rfilename"]]) for entry in listing}
        for entry in listing:
            if "lfs" in entry:
                self.large_files[entry["lfs"]["sha256"]] = entry["rfilename"], files[entry["rfilename"]]
        return commit

    def fail(self, pattern, status, headers=None, body=b"", times=math.inf):
        self.faults.append(Fault(pattern, status, headers or {}, body, times))


def listing_entry(name, data):
    entry = {"rfilename": name, "size": len(data), "blobId": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
    if name.endswith(".safetensors"):
        entry["lfs"] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
    return entry


def xorb(data):
    """Xet's container of chunks. Each has a header of version, stored size, compression (none here) and true size."""
    parts = []
    for start in range(0, len(data), CHUNK):
        chunk = data[start : start + CHUNK]
        size = len(chunk).to_bytes(3, "little")
        parts += [b"\0", size, b"\0", size, chunk]
    return b"".join(parts)


class Handler(BaseHTTPRequestHandler):
    """Answers one request to the stand-in hub."""

    def do_GET(self):
        path = urlparse(self.path).path
        request = f"{self.command} {path}"
        self.server.requests.append(request)
        self.server.on_request(request)
        for fault in self.server.faults:
            if fault.times and re.search(fault.pattern, request):
                fault.times -= 1
                return self.answer(fault.status, fault.body, fault.headers)
        routes = {
            r"/api/models/[^/]+/[^/]+/xet-read-token/\w+": self.xet_token,
            r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?": self.listing,
            r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)": self.file,
            r"/v2/reconstructions/(\w+)": self.reconstruction,
            r"/xorbs/(\w+)": self.xorb_range,
        }
        for route, handle in routes.items():
            if match := re.fullmatch(route, path):
                return handle(*match.groups())
        return self.answer(404)

    do_HEAD = do_GET

    def commit(self, name, revision):
        """Returns the commit's hash, or answers with an error and returns None."""
        if name not in self.server.heads:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        if revision in (None, "main"):
            return self.server.heads[name]
        if revision not in self.server.commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        return revision

    def listing(self, name, revision):
        if commit := self.commit(name, revision):
            siblings = [entry for entry, _ in self.server.commits[commit].values()]
            self.answer_json({"id": name, "sha": commit, "siblings": siblings})

    def file(self, name, revision, file):
        commit = self.commit(name, revision)
        if not commit:
            return None
        token = self.server.tokens.get(name)
        if token and self.headers["Authorization"] != f"Bearer {token}":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if file not in self.server.commits[commit]:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        entry, data = self.server.commits[commit][file]
        etag = entry["lfs"]["sha256"] if "lfs" in entry else entry["blobId"]
        headers = {"X-Repo-Commit": commit, "ETag": etag}
        if self.server.xet and "lfs" in entry:
            headers["X-Xet-Hash"] = etag[::-1]  # a hash of Xet's own, which the listing does not reveal
            headers["X-Xet-Refresh-Route"] = f"{self.server.url}/api/models/{name}/xet-read-token/{commit}"
        if self.command == "GET":
            self.server.downloaded.append(file)
            if file in self.server.drop_once:
                self.server.drop_once.remove(file)
                return self.answer(200, data, headers, sent=len(data) // 2)
        return self.answer_range(data, headers)

    def xet_token(self):
        headers = {
            "X-Xet-Cas-Url": self.server.url,
            "X-Xet-Access-Token": XET_TOKEN,
            "X-Xet-Token-Expiration": int(time.time()) + 3600,
        }
        self.answer(200, b"{}", headers)

    def reconstruction(self, xet_hash):
        """Says which chunks of which xorb make up the range asked for. Each file has one xorb, under its own hash."""
        if self.headers["Authorization"] != f"Bearer {XET_TOKEN}":
            return self.answer(401)
        name, data = self.server.large_files[xet_hash[::-1]]
        start, end = self.asked_range(len(data))
        if start >= len(data):
            return self.answer(416)
        if start == 0:
            self.server.downloaded.append(name)
        first_chunk = start // CHUNK
        end_chunk = math.ceil(end / CHUNK)
        chunks = {"start": first_chunk, "end": end_chunk}
        length = len(data[first_chunk * CHUNK : end_chunk * CHUNK])
        first_byte = first_chunk * (CHUNK_HEADER + CHUNK)
        last_byte = first_byte + length + CHUNK_HEADER * (end_chunk - first_chunk) - 1
        fetch = {
            "url": f"{self.server.url}/xorbs/{xet_hash}?signature=secret",
            "ranges": [{"chunks": chunks, "bytes": {"start": first_byte, "end": last_byte}}],
        }
        terms = [{"hash": xet_hash, "unpacked_length": length, "range": chunks}]
        return self.answer_json(
            {"offset_into_first_range": start % CHUNK, "terms": terms, "xorbs": {xet_hash: [fetch]}}
        )

    def xorb_range(self, xet_hash):
        _, data = self.server.large_files[xet_hash[::-1]]
        self.answer_range(xorb(data), {})

    def asked_range(self, size):
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-").groups()
        end = min(int(last) + 1, size) if last else size
        return int(first), end

    def answer_range(self, data, headers):
        if not self.headers["Range"]:
            return self.answer(200, data, headers)
        start, end = self.asked_range(len(data))
        return self.answer(206, data[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"})

    def answer_json(self, value):
        self.answer(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def answer(self, status, body=b"", headers=None, sent=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in (headers or {}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *arguments):
        pass
