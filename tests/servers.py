"""`gausscore serve` as a child process on free loopback ports, for tests and benchmarks."""

import http.client
import json
import os
import subprocess
import sys
import threading

from prometheus_client.parser import text_string_to_metric_families

import gausscore

COMMAND = [sys.executable, "-m", "gausscore"]


class Server:
    """Ready once constructed. Arguments override the defaults; `log` has the lines of standard error so far."""

    def __init__(self, *arguments, env=None, command=COMMAND, **popen):
        defaults = ["--port", "0", "--metrics-port", "0", "--device", "cpu"]
        self.process = subprocess.Popen(
            [*command, "serve", *defaults, *map(str, arguments)],
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, **(env or {})},
            **popen,
        )
        self.log = []
        for line in self.process.stderr:
            self.log.append(line)
            if '"message": "ready"' in line:
                break
        else:
            raise RuntimeError(f"the server exited with {self.process.wait()}:\n{''.join(self.log)}")
        ready = json.loads(line)
        self.target, self.metrics_port = ready["address"], ready.get("metrics_port")
        self._reader = threading.Thread(
            target=lambda: [self.log.append(line) for line in self.process.stderr], daemon=True
        )
        self._reader.start()

    def client(self, **options):
        return gausscore.Client(self.target, **options)

    def exposition(self):
        """The text that Prometheus would see."""
        connection = http.client.HTTPConnection("127.0.0.1", self.metrics_port)
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
        connection.close()
        return text

    def scrape(self):
        """Every sample of it."""
        return [sample for family in text_string_to_metric_families(self.exposition()) for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples of one name that have these labels."""
        return sum(
            sample.value for sample in self.scrape() if sample.name == name and labels.items() <= sample.labels.items()
        )

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(40)
        finally:
            self.process.kill()
            self._reader.join(5)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
