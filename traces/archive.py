"""Zip a trace, and get back what is left of a zip that was cut short."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from vllm_trace.traces.layout import MANIFEST

_SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<8xH8xI4xHH")
"""The method, the compressed size, and the lengths of the name and of the extra field."""


def write_zip(folder: Path, target: Path) -> None:
    """The manifest comes first and the segments in order, so any beginning of the file is a trace."""
    target.touch(mode=0o600, exist_ok=False)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.rglob("*"), key=lambda path: (path.name != MANIFEST, path)):
            archive.write(path, path.relative_to(folder))


def salvage(data: bytes) -> zipfile.ZipFile:
    whole = io.BytesIO()
    with zipfile.ZipFile(whole, "w") as archive:
        for name, content in dict(_members(data)).items():
            archive.writestr(name, content)
    return zipfile.ZipFile(whole)


def _members(data: bytes) -> Iterator[tuple[str, bytes]]:
    """`zipfile` needs the directory at the end. Without it, each member still has a header of its own."""
    offset = data.find(_SIGNATURE)
    while 0 <= offset <= len(data) - _LOCAL_HEADER.size:
        method, size, name_length, extra_length = _LOCAL_HEADER.unpack_from(data, offset)
        name = data[offset + _LOCAL_HEADER.size :][:name_length].decode(errors="replace")
        start = offset + _LOCAL_HEADER.size + name_length + extra_length
        if start > len(data) or not name:
            break
        if method == zipfile.ZIP_DEFLATED:
            inflater = zlib.decompressobj(-zlib.MAX_WBITS)
            yield name, inflater.decompress(data[start:])
            size = len(data) - start - len(inflater.unused_data)
        else:
            yield name, data[start : start + size]
        offset = data.find(_SIGNATURE, start + size)
