"""A stand-in for vLLM's /pooling route."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from transformers import AutoModelForTokenClassification


class Pooling(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, request["task"], request["use_activation"]) == ("/pooling", "token_classify", False)
        self.server.keys.append(self.headers["Authorization"])
        with torch.no_grad():
            tables = [self.server.model(torch.tensor([ids])).logits[0].tolist() for ids in request["input"]]
        status, reply = self.server.spoil([{"index": at, "data": table} for at, table in enumerate(tables)][::-1])
        body = reply.encode() if isinstance(reply, str) else json.dumps({"data": reply}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Pooling) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def load(folder, spoil=lambda items: (200, items)):
            server.model, server.spoil, server.keys = AutoModelForTokenClassification.from_pretrained(folder), spoil, []
            return f"http://127.0.0.1:{server.server_port}"

        load.server = server
        yield load
        server.shutdown()
