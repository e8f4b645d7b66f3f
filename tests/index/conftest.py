from tests.kernels.conftest import backend

__all__ = ["backend"]
