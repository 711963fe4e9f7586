from tests.graph.backends import device  # noqa: F401
