import pytest


@pytest.fixture(autouse=True)
def card(request):
    """The card of `--backend ptx:CARD`."""
    if not hasattr(request.config, "ptx_card"):
        pytest.skip("needs --backend ptx:CARD; see docs/internals/ptx-executor.md")
    return request.config.ptx_card


@pytest.fixture
def backend(card, request):
    return request.config.getoption("backend")


@pytest.fixture
def triton(backend):
    if "mosaic" in backend:
        pytest.skip("these kernels are written for Triton")
    return pytest.importorskip("jax.experimental.pallas.triton")
