"""A hub on 127.0.0.1 that answers as huggingface.co does, with its CDN on a second port."""

import collections
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

MODEL = "owner/model"
Request = collections.namedtuple("Request", "server method file token range")


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


def etag(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def split_path(path):
    """Returns what precedes the revision, the revision, and the file's name, if any."""
    parts = re.fullmatch(r"(.*?/(?:resolve|bytes|revision))/([^/]+)/?(.*)", path).groups()
    return map(urllib.parse.unquote, parts)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, headers=None, body=b"not the file"):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server.hub
        path, revision, name = split_path(self.path)
        token = self.headers["Authorization"]
        server = "cdn" if self.server is hub.cdn else "hub"
        hub.requests.append(Request(server, self.command, name, token, self.headers["Range"]))
        commit = hub.refs.get(revision, revision)
        if path == "/bytes":
            self.send_file(name, hub.commits[commit][name])
        elif status := hub.status() if callable(hub.status) else hub.status:
            self.reply(*status)
        elif path == f"/api/models/{MODEL}/revision" and hub.lists_files:
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            self.reply(200, body=json.dumps({"sha": commit, "siblings": siblings}).encode())
        elif path == "/old-name/resolve":
            self.reply(307, {"Location": self.path.replace("old-name", MODEL)})
        elif path != f"/{MODEL}/resolve":
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif hub.token and token != f"Bearer {hub.token}":
            self.reply(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        elif commit not in hub.commits:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif name not in hub.commits[commit]:
            self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            self.redirect(commit, name, hub.commits[commit][name])

    do_HEAD = do_GET

    def redirect(self, commit, name, data):
        hub = self.server.hub
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{etag(name, data)}"'}
        headers["Location"] = f"/bytes/{commit}/{name}"
        if is_large(name):
            headers["Location"] = url_of(hub.cdn) + headers["Location"]
            headers["X-Linked-Size"] = len(data)
        self.reply(302 if is_large(name) else 307, headers | hub.headers)

    def send_file(self, name, data):
        faults = self.server.hub.faults[name]
        fault = faults.pop(0) if faults and self.command == "GET" else None
        if callable(fault):
            fault()
        start = int((self.headers["Range"] or "bytes=0-")[6:-1]) if fault != "no range" else 0
        headers = {"ETag": f'W/"{etag(name, data)}"', "Content-Length": len(data) - start}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        body = data[start:]
        if fault == "cut":
            body, self.close_connection = body[: len(body) // 2], True
        elif fault == "damaged":
            body = bytes(len(body))
        elif fault == "long":
            body, headers = body + b"more", {}
        if isinstance(fault, int):
            self.reply(fault)
        elif isinstance(fault, tuple):
            self.reply(*fault)
        elif isinstance(fault, threading.Event):
            self.reply(206 if start else 200, headers, body[: len(body) // 2])
            fault.wait()
            self.wfile.write(body[len(body) // 2 :])
        else:
            self.reply(206 if start else 200, headers, body)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub, tls):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.scheme = hub, "https" if tls else "http"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


def url_of(server):
    return f"{server.scheme}://127.0.0.1:{server.server_port}"


class Hub:
    def __init__(self, tls=None):
        self.commits, self.refs, self.requests = {}, {}, []
        self.token = None  # gates the model
        self.status = None  # (status, headers) in answer to everything, or a function to give it
        self.lists_files = True  # some mirrors do not
        self.headers = {}  # replace those of the redirects
        # For each file, what befalls its next downloads: an HTTP status, (status, headers), a
        # function to call first, an Event to wait for halfway, "cut", "damaged", "long" or
        # "no range".
        self.faults = collections.defaultdict(list)
        self.front, self.cdn = Server(self, tls), Server(self, tls)
        self.url = url_of(self.front)

    def publish(self, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.refs[revision] = files, commit
        return commit

    def downloads(self, name):
        """The Range header of each request to the CDN for a large file."""
        return [r.range for r in self.requests if (r.server, r.file) == ("cdn", name)]

    def close(self):
        for server in (self.front, self.cdn):
            server.shutdown()
            server.server_close()
