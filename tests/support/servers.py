"""Stand-ins on loopback for S3, and for wandb and MLflow."""

import io
import json
import re
import threading
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape


@contextmanager
def serving(handler):
    """Yields the server. Its `requests` are (method, path, headers, body), and its `objects` are by bucket and key."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.requests, server.objects, server.uploads, server.failures = [], {}, {}, 0
    server.address = f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        body = (
            self._chunks()
            if "chunked" in self.headers.get("Transfer-Encoding", "")
            else self.rfile.read(int(self.headers.get("Content-Length", 0)))
        )
        self.server.requests.append((self.command, self.path, str(self.headers), body))
        status, content, headers = self.reply(body)
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def _chunks(self, stream=None):
        stream, body = stream or self.rfile, b""
        while size := int(stream.readline().partition(b";")[0], 16):
            body += stream.read(size)
            stream.readline()
        while stream.readline().strip():
            pass
        return body

    def log_message(self, *arguments):
        pass


class Trackers(_Handler):
    """Enough of wandb for a run to start and upload its files. It refuses all that MLflow asks."""

    def reply(self, body):
        project = {"id": "1", "name": "p", "entity": {"id": "1", "name": "e"}}
        data = {"viewer": {"id": "1", "entity": "e", "flags": "{}"}, "model": None, "project": None}
        if b"UpsertBucket" in body:
            data["upsertBucket"] = {
                "bucket": {"id": "1", "name": json.loads(body)["variables"].get("name"), "project": project}
            }
        if b"createRunFiles" in body:
            names = json.loads(body)["variables"]["files"]
            files = [{"name": name, "uploadUrl": f"http://{self.server.address}/upload/{name}"} for name in names]
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        is_refused = "mlflow" in self.path or b"createArtifact" in body
        return 400 if is_refused else 200, json.dumps({"data": data}).encode(), {}


class S3(_Handler):
    """What pyarrow asks of S3. It answers the next `failures` requests with 503, and refuses a `forbidden` key."""

    def reply(self, body):
        url, objects = urlsplit(self.path), self.server.objects
        key, query = (
            unquote(url.path).lstrip("/"),
            {name: values[0] for name, values in parse_qs(url.query, True).items()},
        )
        if "aws-chunked" in self.headers.get("Content-Encoding", ""):
            body = self._chunks(io.BytesIO(body))
        if self.server.failures:
            self.server.failures -= 1
            return 503, b"<Error><Code>SlowDown</Code></Error>", {}
        if "forbidden" in key:
            return 403, b"<Error><Code>AccessDenied</Code></Error>", {}
        if "list-type" in query:
            return 200, self._listing(key.strip("/"), query), {}
        if "uploads" in query:
            self.server.uploads[key] = {}
            return 200, b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>", {}
        if "partNumber" in query:
            self.server.uploads[key][int(query["partNumber"])] = body
        elif "uploadId" in query:
            objects[key] = b"".join(part for _, part in sorted(self.server.uploads.pop(key).items()))
            return 200, b"<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>", {}
        elif "delete" in query:
            for name in re.findall(r"<Key>(.*?)</Key>", body.decode()):
                objects.pop(f"{key.strip('/')}/{name}", None)
            return 200, b"<DeleteResult></DeleteResult>", {}
        elif self.command == "PUT":
            objects[key] = body
        elif self.command == "DELETE":
            objects.pop(key, None)
        elif "/" in key.strip("/"):
            if key not in objects:
                return 404, b"<Error><Code>NoSuchKey</Code></Error>", {}
            start, _, end = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            return (
                200,
                objects[key][int(start) : int(end) + 1 if end else None],
                {"Last-Modified": formatdate(0, usegmt=True)},
            )
        return 200, b"", {"ETag": '"1"'}

    def _listing(self, bucket, query):
        prefix, entries = query.get("prefix", ""), {}
        for key, content in sorted(self.server.objects.items()):
            if (name := key.removeprefix(f"{bucket}/")).startswith(prefix):
                folder, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    entries[folder] = f"<CommonPrefixes><Prefix>{escape(prefix + folder)}/</Prefix></CommonPrefixes>"
                else:
                    entries[name] = f"<Contents><Key>{escape(name)}</Key><Size>{len(content)}</Size></Contents>"
        listed = "".join(entries.values())
        return f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{listed}</ListBucketResult>".encode()
