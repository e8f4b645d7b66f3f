"""The online peers, each a server process on a loopback port: PyKEEN behind mosec, and a bare gRPC echo."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import grpc
import mosec
import uvloop

from benchmarks import MALLOC


@contextlib.contextmanager
def hosted(name):
    """Run "mosec" or "echo", and yield its process and its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--address", "127.0.0.1", "--port", str(port), "--timeout", "30000", "--log-level", "error"]
    process = subprocess.Popen(
        [sys.executable, "-m", "benchmarks.hosts", *options, name],
        stdout=subprocess.DEVNULL,
        env=os.environ | MALLOC if name == "mosec" else None,
    )
    try:
        for _ in range(600):
            with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield process, port
    finally:
        process.terminate()
        process.wait()


class HttpCaller:
    """Kept-alive HTTP connections, as light as a client can be."""

    def __init__(self, port, path):
        self._port, self._idle = port, []
        self._head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n".encode()

    async def post(self, value):
        reader, writer = self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
        body = json.dumps(value).encode()
        writer.write(b"%scontent-length: %d\r\n\r\n%s" % (self._head, len(body), body))
        header = await reader.readuntil(b"\r\n\r\n")
        reply = await reader.readexactly(int(header.lower().split(b"content-length:")[1].split()[0]))
        self._idle.append((reader, writer))
        return json.loads(reply)


class PykeenWorker(mosec.Worker):
    def __init__(self):
        import torch

        from benchmarks import wn18rr

        torch.set_grad_enabled(False)
        self._tensor, self._model = torch.tensor, wn18rr.pykeen_model()

    def forward(self, query):
        best = self._model.score_t(self._tensor([query]))[0].topk(10)
        return {"ids": best.indices.tolist(), "scores": best.values.tolist()}


async def serve_echo(port):
    async def echo(request, _):
        return request

    server = grpc.aio.server()
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("bare", {"Echo": grpc.unary_unary_rpc_method_handler(echo)})]
    )
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    if sys.argv.pop() == "echo":
        uvloop.run(serve_echo(sys.argv[sys.argv.index("--port") + 1]))
    else:
        host = mosec.Server()
        host.append_worker(PykeenWorker)
        host.run()
