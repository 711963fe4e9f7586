"""A Hugging Face hub on a local port, whose repositories are the folders OWNER/REPO under a root.

Another revision of one is the folder OWNER/REPO@REVISION.
"""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse

from huggingface_hub import constants, hf_api

COMMIT = "a" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    commit = COMMIT

    def do_GET(self):
        words = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path).strip("/").split("/")
        is_api = words[:2] == ["api", "models"]
        owner, repo, *rest = words[2:] if is_api else words
        if not (folder := self.server.root / owner / repo).is_dir():
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        revisions = {path.name.partition("@")[2]: path for path in folder.parent.glob(f"{repo}@*")}
        commits = {hashlib.sha1(name.encode()).hexdigest(): path for name, path in revisions.items()}
        if rest[1:] and rest[1] not in ("main", COMMIT):
            if not (folder := (revisions | commits).get(rest[1])):
                return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            self.commit = next(commit for commit, path in commits.items() if path == folder)
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        if is_api:
            tree = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in files]
            listing = tree if rest[:1] == ["tree"] else {"id": f"{owner}/{repo}", "sha": self.commit}
            return self.answer(200, json.dumps(listing).encode(), {})
        if (name := "/".join(rest[2:])) not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.sent.append(name)
        body = files[name].read_bytes()
        return self.answer(200, body, {"ETag": hashlib.sha256(name.encode() + body).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"X-Repo-Commit": self.commit, "Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(root, cache, monkeypatch):
    """Point this process's hub client at `root`. The server's `sent` lists the files that were downloaded."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.sent, url = root, [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
