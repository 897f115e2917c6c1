"""The two containers in which RLDS datasets are published. Each record is one episode."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import google_crc32c
import pyarrow as pa

from thinkworld_episodes.readers.rlds.example import varint

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")

BLOCK_BYTES, BLOCK_HEADER_BYTES = 65536, 24
# The data's size, the chunk's kind and its number of records, among two hashes and the decoded size.
CHUNK_HEADER = struct.Struct("<8xQ8xc7s8x")
CODECS = {b"b": "brotli", b"z": "zstd", b"s": "snappy"}
INDEX_BITS = 32


class TfRecordShard:
    """Records end to end, each as its length, a checksum of that, its bytes and a checksum of those.

    A record's address is the offset of its bytes in the file.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")

    def close(self) -> None:
        self._file.close()

    def records(self) -> Iterator[tuple[int, bytes | None]]:
        """Yields each address and record, or None for a damaged record. Raises `OSError` if the rest is lost."""
        file, size = self._file, os.fstat(self._file.fileno()).st_size
        while header := file.read(HEADER.size):
            address = file.tell()
            if len(header) < HEADER.size:
                raise OSError("it is cut short")
            length, checksum = HEADER.unpack(header)
            if checksum != _masked_crc(header[:8]):
                raise OSError(f"it has no TFRecord header at byte {address - HEADER.size:,}")
            if address + length + FOOTER.size > size:
                raise OSError("it is cut short")
            record = file.read(length)
            (checksum,) = FOOTER.unpack(file.read(FOOTER.size))
            yield address, record if checksum == _masked_crc(record) else None

    def read(self, address: int, start: int, stop: int) -> bytes:
        """Gives part of a record."""
        self._file.seek(address + start)
        return self._file.read(stop - start)


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


class ArrayRecordShard:
    """Riegeli's container, as BC-Z 1.0.1 has it: chunks of compressed records, then an index of the chunks.

    A header interrupts the file at every 64 KiB block. The last block says where the index begins. A record's
    address is its chunk's offset, shifted left by `INDEX_BITS`, plus its index within the chunk.

    The format's own library is not used, since it hangs or crashes in a loader's forked workers.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._size = os.fstat(self._file.fileno()).st_size
        self._last: tuple[int, list[bytes]] = -1, []

    def close(self) -> None:
        self._file.close()

    def records(self) -> Iterator[tuple[int, bytes | None]]:
        """Yields each address and record, or None for a damaged record. Raises `OSError` if the rest is lost."""
        offset, end = 0, self._index_offset()
        while offset < end:
            kind, count, data = self._chunk(offset)
            following = self._file.tell()
            if kind == b"t":
                raise OSError("its records are transposed, which TensorFlow Datasets never does")
            if kind == b"r":
                try:
                    records: Sequence[bytes | None] = _chunk_records(data, count)
                except OSError:
                    records = [None] * min(count, len(data))
                yield from (((offset << INDEX_BITS) + index, record) for index, record in enumerate(records))
            offset = following

    def read(self, address: int, start: int, stop: int) -> bytes:
        """Gives part of a record."""
        offset, index = divmod(address, 1 << INDEX_BITS)
        if self._last[0] != offset:
            _, count, data = self._chunk(offset)
            self._last = offset, _chunk_records(data, count)
        return self._last[1][index][start:stop]

    def _index_offset(self) -> int:
        """A file that is cut short has no index, and is read as far as it goes."""
        with suppress(OSError):
            _, count, data = self._chunk(max(0, self._size - BLOCK_BYTES))
            # The postscript's first field, after its one-byte tag.
            if count and (offset := varint(_chunk_records(data, count)[0], 1)[0]) < self._size:
                return offset
        return self._size + 1

    def _chunk(self, offset: int) -> tuple[bytes, int, bytes]:
        """Gives a chunk's kind, its number of records and its data."""
        self._file.seek(offset)
        size, kind, count = CHUNK_HEADER.unpack(self._read_across_blocks(CHUNK_HEADER.size))
        return kind, int.from_bytes(count, "little"), self._read_across_blocks(size)

    def _read_across_blocks(self, size: int) -> bytes:
        parts = []
        while size:
            if self._file.tell() % BLOCK_BYTES == 0:
                self._file.seek(BLOCK_HEADER_BYTES, os.SEEK_CUR)
            if self._file.tell() + size > self._size:
                raise OSError("it is cut short")
            parts.append(self._file.read(min(size, BLOCK_BYTES - self._file.tell() % BLOCK_BYTES)))
            size -= len(parts[-1]) or size
        return b"".join(parts)


def _chunk_records(data: bytes, count: int) -> list[bytes]:
    """A chunk holds its codec, the length of its list of sizes, that list, and then the records end to end."""
    length, start = varint(data, 1)
    sizes, values = (
        _decompressed(part, data[:1]) for part in (data[start : start + length], data[start + length :])
    )
    records, position, first = [], 0, 0
    for _ in range(count):
        size, position = varint(sizes, position)
        records.append(values[first : first + size])
        first += size
    if first != len(values):
        raise OSError("a chunk's records do not have their listed sizes")
    return records


def _decompressed(data: bytes, codec: bytes) -> bytes:
    if codec == b"\0":
        return data
    size, start = varint(data, 0)
    # No protobuf message reaches 2 GiB.
    if codec not in CODECS or size >= 2**31:
        raise OSError("a chunk is damaged")
    try:
        return pa.decompress(data[start:], size, CODECS[codec], asbytes=True)
    except pa.ArrowException as error:
        raise OSError(str(error)) from error


SHARD_TYPES: dict[str, type[TfRecordShard | ArrayRecordShard]] = {
    "tfrecord": TfRecordShard,
    "array_record": ArrayRecordShard,
}
