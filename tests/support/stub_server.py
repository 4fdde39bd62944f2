"""An OpenAI-compatible server on loopback whose replies, and faults, a test scripts."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prmtrain.policy.server import PROBE


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.get("messages", [{}])[0].get("content") == PROBE:
            self.send(200, {"usage": {"prompt_tokens": server.count(body)}})
            return
        with server.lock:
            server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            fault = next(server.faults, None)
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        reply = None if fault else self.completion(body)
        with server.lock:
            server.busy -= 1
        with suppress(ConnectionError):
            fault(self) if fault else self.send(200, reply)

    def completion(self, body):
        prompt = body["prompt"] if "prompt" in body else "\n\n".join(turn["content"] for turn in body["messages"])
        text = self.server.reply(prompt, body["seed"])
        text, finish = text if isinstance(text, tuple) else (text, "stop")
        choice = {"text": text} if "prompt" in body else {"message": {"role": "assistant", "content": text}}
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": len(text.split()) + 1}
        return {"choices": [choice | {"finish_reason": finish}], "usage": usage}

    def send(self, status, content, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serve(reply, faults=(), models=("stub",), count=lambda body: 0):
    """`reply(prompt, seed)` gives a text, or a text and its finish reason. Each fault answers one request.

    The probes of whether a reply is continued are answered apart, with `count(body)` as their number of tokens.
    """
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.reply, server.faults, server.models = reply, iter(faults), models
        server.count = count
        server.requests, server.lock, server.busy, server.most_busy = [], threading.Lock(), 0, 0
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


KEY = "sk-do-not-show"


def answer(status, content, **headers):
    return lambda handler: handler.send(status, content, **headers)


def choice(text, finish="stop", tokens=0, more=None, **fields):
    reply = {"choices": [{"message": {"content": text}, "finish_reason": finish, **fields}]}
    return answer(200, reply | {"usage": {"completion_tokens": tokens}} | (more or {}))


def trickle(handler):
    handler.send(200, b"", Content_Length=1000)
    for _ in range(1000):
        handler.wfile.write(b" ")
        time.sleep(0.02)


FAULTS = {
    "status 429": answer(429, b"slow down", Retry_After=0),
    "status 500": answer(500, f"no such key: {KEY}".encode()),
    "the reply is empty": answer(200, b""),
    "cut off or not JSON": answer(200, b'{"choices": [{"mess', Content_Length=99),
    "holds no completion": answer(200, {"choices": [], "key": KEY}),
    "the completion is empty": choice(None),
    "finish_reason: abort": choice("half", "abort"),
    "disconnected": lambda handler: None,
    "more than 0.1 seconds": lambda handler: handler.rfile.read(1),  # until the client hangs up
    "took more than": trickle,
}
