"""The two containers in which RLDS datasets are published. Each record is one episode."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c

from thinkworld_episodes.errors import InputError

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")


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
    """Compressed records with an index, as BC-Z 1.0.1 has them. A record's address is its number."""

    def __init__(self, path: Path) -> None:
        try:
            from array_record.python.array_record_module import ArrayRecordReader
        except ModuleNotFoundError:
            raise InputError(
                f"{path} is an ArrayRecord file: install thinkworld-episodes[array-record]."
            ) from None

        # With no read-ahead there are no threads, which would not survive a fork.
        self._reader = ArrayRecordReader(str(path), "readahead_buffer_size:0,max_parallelism:0")
        if not self._reader.ok():
            raise OSError("it is not a whole ArrayRecord file")
        self._last = -1, b""

    def close(self) -> None:
        self._reader.close()

    def records(self) -> Iterator[tuple[int, bytes | None]]:
        for address in range(self._reader.num_records()):
            yield address, self._record(address)

    def read(self, address: int, start: int, stop: int) -> bytes:
        return self._record(address)[start:stop]

    def _record(self, address: int) -> bytes:
        if self._last[0] != address:
            try:
                self._last = address, self._reader.read([address])[0]
            except RuntimeError as error:
                raise OSError(str(error)) from error
        return self._last[1]


SHARD_TYPES: dict[str, type[TfRecordShard | ArrayRecordShard]] = {
    "tfrecord": TfRecordShard,
    "array_record": ArrayRecordShard,
}
