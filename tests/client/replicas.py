"""Servers that start in milliseconds on a thread of the test's own process."""

import asyncio
import concurrent.futures
import threading

import uvloop

import gausscore
from gausscore._forks import starting_asyncio
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.kernels.devices import open_backend
from gausscore_server.rpc.server import Config, serving
from tests.ports import reserved_port


class Replica:
    """It listens once started, and is ready from then on or, if it is `held`, once `release` is called."""

    def __init__(self, **config):
        self.port, self._config, self._thread = reserved_port(), config, None
        self.target = f"127.0.0.1:{self.port}"

    def start(self, held=False):
        listening, self._released = threading.Event(), threading.Event()
        self._ready, self._stop = concurrent.futures.Future(), concurrent.futures.Future()
        self._telemetry = Telemetry()

        def open_when_released(device):
            listening.set()
            self._released.wait()
            return open_backend(device)

        async def serve():
            with starting_asyncio():
                config = Config(
                    port=self.port, device="cpu", open_backend=open_when_released, grace_seconds=0, **self._config
                )
            async with serving(config, self._telemetry):
                self._ready.set_result(None)
                await asyncio.wrap_future(self._stop)

        self._thread = threading.Thread(target=lambda: uvloop.run(serve()), daemon=True)
        self._thread.start()
        assert listening.wait(60)
        if not held:
            self.release()
        return self

    def release(self):
        self._released.set()
        self._ready.result(60)

    def stop(self):
        if self._thread:
            self.release()
            self._stop.set_result(None)
            self._thread.join()
            self._thread = None

    def client(self, **options):
        return gausscore.Client(self.target, **options)

    def calls(self, **labels):
        """How many calls with these labels have ended since it started."""
        samples = (sample for family in self._telemetry.registry.collect() for sample in family.samples)
        return sum(
            each.value
            for each in samples
            if each.name == "gausscore_calls_total" and labels.items() <= each.labels.items()
        )
