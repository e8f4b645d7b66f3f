"""The floor for sending bytes: a bare gRPC server, in a process of its own, that joins chunks into an array."""

import contextlib
import itertools
import subprocess
import sys

import grpc
import numpy as np
import uvloop

CHUNK_BYTES = 1 << 20


async def serve():
    async def count(chunks, _):
        array, filled = np.empty(int(await anext(chunks)), np.uint8), 0
        async for chunk in chunks:
            array[filled : (filled := filled + len(chunk))] = np.frombuffer(chunk, np.uint8)
        return b"%d" % filled

    server = grpc.aio.server()
    handlers = {"Count": grpc.stream_unary_rpc_method_handler(count)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Sink", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()


@contextlib.contextmanager
def sink():
    """A function that sends a contiguous array's bytes, and returns how many arrived."""
    with subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE) as process:
        try:
            target = f"127.0.0.1:{int(process.stdout.readline())}"
            with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
                count = channel.stream_unary("/Sink/Count")

                def send(array):
                    data = array.data.cast("B")
                    chunks = (bytes(data[at : at + CHUNK_BYTES]) for at in range(0, len(data), CHUNK_BYTES))
                    return int(count(itertools.chain([b"%d" % len(data)], chunks)))

                yield send
        finally:
            process.terminate()


if __name__ == "__main__":
    uvloop.run(serve())
