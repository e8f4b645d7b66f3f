"""`gausscore serve` under torchrun, for tests and benchmarks."""

import json
import os
import sys

from tests.servers import COMMAND, Server

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ONE_MACHINE = ["--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file"]
PRIVATE_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
PATIENT = ["--rank-timeout-seconds", "60"]  # on a busy machine, a slow rank is not a lost one


class Ranks(Server):
    """By default, with the command that docs/scaling.md gives for one machine. `process` is torchrun."""

    def __init__(self, size, *arguments, torchrun=ONE_MACHINE, env=PRIVATE_STORE, command=COMMAND, within=()):
        launcher = [*within, *TORCHRUN, "--nproc-per-node", str(size), *torchrun, "--no-python", *command]
        super().__init__(*PATIENT, *arguments, env=env, command=launcher)

    def logged(self, message):
        """The ranks' lines with this message; torchrun's own are not JSON."""
        lines = (json.loads(line) for line in list(self.log) if line.startswith('{"time"'))
        return [line for line in lines if line["message"] == message]

    def pids(self):
        """The process of each rank, as of its latest start."""
        return {line["rank"]: line["pid"] for line in self.logged("joined")}

    def signal(self, rank, number):
        os.kill(self.pids()[rank], number)
