"""A checkpoint's file: a magic string, its step, and the rest as msgpack under zlib, which has its own checksum."""

import struct
import zlib

import msgpack

from vllm_trace.traces import limits
from vllm_trace.traces.events import Checkpoint, Stamped, Start
from vllm_trace.traces.format import spools
from vllm_trace.traces.format.segments import type_checked
from vllm_trace.traces.limits import Damaged

_MAGIC = b"VTCHECK2"
HEAD = struct.Struct("<8sQ")


def pack_checkpoint(checkpoint: Checkpoint) -> bytes:
    start = Stamped(checkpoint.step, checkpoint.time_us, Start(checkpoint.header))
    frames = b"".join(map(spools.frame, [start, *checkpoint.inherited]))
    return HEAD.pack(_MAGIC, checkpoint.step) + zlib.compress(msgpack.packb([frames, checkpoint.state]), 1)


def step_of_checkpoint(head: bytes) -> int:
    if len(head) < HEAD.size or not head.startswith(_MAGIC):
        raise Damaged("is no checkpoint")
    return int(HEAD.unpack_from(head)[1])


def read_checkpoint(data: bytes) -> Checkpoint:
    step, inflater = step_of_checkpoint(data), zlib.decompressobj()
    try:
        body = inflater.decompress(data[HEAD.size :], limits.FILE_BYTES)
        if not inflater.eof:
            raise Damaged("is cut short, or unpacks to more than the limit")
        frames, state = msgpack.unpackb(body)
        start, *inherited = type_checked(spools.read_spool(frames, last=False))
        if not isinstance(start.event, Start) or start.step != step or not isinstance(state, bytes):
            raise ValueError("its parts don't fit")
    except (zlib.error, ValueError, TypeError, AttributeError) as error:
        raise Damaged(f"is damaged ({error})") from error
    return Checkpoint(step, start.time_us, start.event.fields, inherited, state)
