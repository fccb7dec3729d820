"""Writes overlaybd images: an ext4 filesystem in LSMT layers, plain or compressed as ZFiles."""

import ctypes
import io
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

from . import images

BLOCK, SECTOR = 4096, 512
# A record's length has 14 bits.
LONGEST_RECORD = 8192
LSMT_MAGIC = b"LSMT\0\1\2\0" + bytes.fromhex("657e63d29444084ca2d2c8ec4fcfae8a")
ZFILE_MAGIC = b"ZFile\0\1\0tuji.yyf@Alibaba"
HEADER, DATA, SEALED, DIGESTS = 1, 2, 4, 16
NOTE = "containerd.io/snapshot/overlaybd"


def ext4(disk: Path, mib: int, *entries: images.Entry) -> None:
    root = disk.with_suffix(".root")
    root.mkdir()
    subprocess.run(["tar", "--extract", "--directory", root], input=images.tar(*entries), check=True)
    command = ["/usr/sbin/mke2fs", "-q", "-t", "ext4", "-b", str(BLOCK), "-d", str(root), str(disk), f"{mib}M"]
    subprocess.run(command, check=True, capture_output=True)


def edit(disk: Path, *commands: str) -> None:
    """Changes the filesystem with commands of debugfs."""
    script = "\n".join(commands).encode()
    subprocess.run(["/usr/sbin/debugfs", "-w", "-f", "-", disk], input=script, check=True, capture_output=True)


def _changes(disk: Path, below: Path | None) -> Iterator[tuple[int, bytes]]:
    with disk.open("rb") as new, open(below or "/dev/zero", "rb") as old:
        while block := new.read(BLOCK):
            if block != old.read(BLOCK):
                yield (new.tell() - BLOCK) // SECTOR, block


def lsmt(disk: Path, below: Path | None = None) -> bytes:
    """The layer that makes `disk` of `below`."""
    data = io.BytesIO()
    records: list[list[int]] = []
    for sector, block in _changes(disk, below):
        if not records or records[-1][0] + records[-1][1] != sector or records[-1][1] == LONGEST_RECORD:
            records.append([sector, 0, (BLOCK + data.tell()) // SECTOR])
        records[-1][1] += BLOCK // SECTOR
        data.write(block)
    index = b"".join(struct.pack("<QQ", sector | length << 50, stored) for sector, length, stored in records)

    def end(flags: int) -> bytes:
        fields = struct.pack("<IIQQQ", 390, flags, BLOCK + data.tell(), len(records), disk.stat().st_size)
        return (LSMT_MAGIC + fields).ljust(BLOCK, b"\0")

    return end(HEADER | DATA | SEALED) + data.getvalue() + index + end(DATA | SEALED)


def zfile(plain: bytes) -> bytes:
    """With lz4 and checksums, as overlaybd's own tools write it."""
    lz4, e2fs = ctypes.CDLL("liblz4.so.1"), ctypes.CDLL("libext2fs.so.2")
    out = ctypes.create_string_buffer(2 * BLOCK)

    def checksum(seed: int, data: bytes) -> bytes:
        return struct.pack("<i", e2fs.ext2fs_crc32c_le(seed, data, ctypes.c_size_t(len(data))))

    blocks = []
    for start in range(0, len(plain), BLOCK):
        block = plain[start : start + BLOCK]
        stored = ctypes.string_at(out, lz4.LZ4_compress_default(block, out, len(block), len(out)))
        blocks.append(stored + checksum(100007, stored))
    data, table = b"".join(blocks), b"".join(struct.pack("<I", len(block)) for block in blocks)

    def end(flags: int) -> bytes:
        places = struct.pack("<IIQQQQ", 96, 0, flags | DIGESTS, SECTOR + len(data), len(blocks), len(plain))
        options = struct.pack("<4xIB11xB", BLOCK, 1, True)
        unsigned = (ZFILE_MAGIC + places + checksum(0, table) + options).ljust(SECTOR, b"\0")
        return unsigned[:28] + checksum(0, unsigned) + unsigned[32:]

    return end(HEADER | DATA) + data + table + end(DATA | SEALED)


def layer(file: bytes, in_tar: bool = False) -> images.Layer:
    stored = images.tar(images.file("overlaybd.commit", file)) if in_tar else file
    made = images.layer_from_tar(stored, "plain")
    made.blob.annotations = {f"{NOTE}/blob-digest": made.diff_id, f"{NOTE}/blob-size": str(len(stored))}
    return made
