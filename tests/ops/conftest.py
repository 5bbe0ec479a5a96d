import pytest

from tests.ops.backends import backend

__all__ = ["backend"]


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    """With `--backend`, the `backend` fixture gives that one alone, even if it is not among its usual ones."""
    choice = metafunc.config.getoption("backend")
    marks = metafunc.definition.iter_markers("parametrize")
    if choice and "backend" in metafunc.fixturenames and not any("backend" in mark.args[0] for mark in marks):
        metafunc.definition.add_marker(pytest.mark.parametrize("backend", [choice], indirect=True))
