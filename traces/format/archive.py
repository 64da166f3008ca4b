"""Zip a trace, and open a zip, or what is left of one. Nothing is ever extracted, so no path in it leads anywhere."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from vllm_trace.traces import limits
from vllm_trace.traces.format.layout import MANIFEST
from vllm_trace.traces.limits import Damaged

_SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<8xH8xI4xHH")
"""The method, the compressed size, and the lengths of the name and of the extra field."""


def write_zip(folder: Path, target: Path) -> None:
    """Zip a trace with its manifest first and its segments in order, so that any beginning of the file is a trace."""
    target.touch(mode=0o600, exist_ok=False)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.rglob("*"), key=lambda path: (path.name != MANIFEST, path)):
            archive.write(path, path.relative_to(folder))


def open_zip(path: Path, *, cut: bool) -> zipfile.ZipFile:
    archive = _salvage(path.read_bytes()) if cut else zipfile.ZipFile(path)
    members = archive.infolist()
    if any(it.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for it in members):
        raise Damaged("it is compressed by another method than deflate. Unzip it yourself")
    if sum(it.file_size for it in members) > limits.FILE_BYTES + limits.ZIP_RATIO * path.stat().st_size:
        raise Damaged("it unzips to more than the limit")
    return archive


def _salvage(data: bytes) -> zipfile.ZipFile:
    whole = io.BytesIO()
    with zipfile.ZipFile(whole, "w") as archive:
        for name, content in dict(_members(data)).items():
            archive.writestr(name.partition("\0")[0] or "unnamed", content)  # zipfile cuts a name there
    return zipfile.ZipFile(whole)


def _members(data: bytes) -> Iterator[tuple[str, bytes]]:
    """The members of a truncated zip, by their own headers. `zipfile` would need the directory at the end."""
    offset, room = data.find(_SIGNATURE), limits.FILE_BYTES + 8 * len(data)
    while 0 <= offset <= len(data) - _LOCAL_HEADER.size:
        method, size, name_length, extra_length = _LOCAL_HEADER.unpack_from(data, offset)
        name = data[offset + _LOCAL_HEADER.size : offset + _LOCAL_HEADER.size + name_length].decode(errors="replace")
        start = offset + _LOCAL_HEADER.size + name_length + extra_length
        if start > len(data) or not name:
            break
        if method == zipfile.ZIP_DEFLATED:
            inflater = zlib.decompressobj(-zlib.MAX_WBITS)
            content = inflater.decompress(memoryview(data)[start:], room + 1)
            if (room := room - len(content)) < 0:
                raise Damaged("it unzips to more than the limit")
            yield name, content
            size = len(data) - start - len(inflater.unused_data)
        else:
            yield name, data[start : start + size]
        offset = data.find(_SIGNATURE, start + size)
