"""In the bundle, this file takes the place of the recorder's modules that import pyarrow, which alone would fill half.

The packer keeps a segment that it can't pack as it was spooled, and every reader takes that form too.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Missing


class Packing:
    def __init__(self, *args):
        pass

    def add(self, events):
        raise ValueError("the bundle has no pyarrow")


class _Missing:
    """Stands for a class or a function."""

    def __init__(self, *args, **kwargs):
        raise OSError("the bundle has no pyarrow")
