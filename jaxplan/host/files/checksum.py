"""A checksum of a whole file, at its end.

HDF5 has none for single numbers or text, and one wrong bit in its bookkeeping can make it loop for
ever. It ignores bytes after its own, and drops them when another program edits the file.
"""

import os
import zlib
from typing import BinaryIO

_MARK = b"\njaxplan crc32 "
_LENGTH = len(_MARK) + 8
_PIECE = 2**24


def trailer(contents: memoryview) -> bytes:
    """What to write after `contents`."""
    return _spell(zlib.crc32(contents))


def verify(file: BinaryIO) -> None:
    """Raises if `file` ends in a trailer that does not match the rest."""
    start = file.seek(max(file.seek(0, os.SEEK_END) - _LENGTH, 0))
    tail = file.read()
    if (place := tail.find(_MARK)) < 0:
        return
    file.seek(0)
    size, checksum = start + place, 0
    for done in range(0, size, _PIECE):
        checksum = zlib.crc32(file.read(min(_PIECE, size - done)), checksum)
    if tail[place:] != _spell(checksum):
        raise ValueError("its checksum does not match")


def _spell(checksum: int) -> bytes:
    return b"%b%08x" % (_MARK, checksum)
