import pytest

from tests.kernels.backends import opened


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    if request.param == "cuda":
        pytest.importorskip("triton")
    return opened(request.param)
