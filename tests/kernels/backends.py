"""The back ends, each opened once for all tests."""

from functools import cache

from gausscore_server.kernels.devices import open_backend

opened = cache(open_backend)
