from tests.ops.backends import backend

__all__ = ["backend"]
