"""An artifact's bytes as whole lines of UTF-8, whatever it was compressed with or encoded in."""

import codecs
import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

import numpy as np

from lab import thresholds
from lab.feeds.formats.layout import MAX_ROW_BYTES, UnreadableFile

MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 32 << 20
WINDOW_BYTES = 1 << 20  # stays in the processor's cache from one count to the next
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_OTHER_PACKAGES = {
    "xl/workbook.bin": "an xlsb workbook",
    "word/document.xml": "a Word document",
    "META-INF/manifest.xml": "an OpenDocument file, such as ods",
    "Index/Document.iwa": "an Apple Numbers document",
}
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an xls or a password-protected workbook",
    b"\x09\x00\x04\x00": "an xls workbook",
    b"\x09\x04\x06\x00": "an xls workbook",
    b"%PDF-": "a PDF",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh91AY": "compressed with bzip2",
    b"7z\xbc\xaf": "a 7z archive",
    b"\x1f\x8b": "compressed twice",
    b"PK\x03\x04": "a workbook or zip inside an archive",
}


def unread_format(what: str) -> UnreadableFile:
    return UnreadableFile(
        "format", f"the file is {what}, which is not read; expected delimited text, JSON, Parquet or xlsx"
    )


@contextmanager
def _archive_errors() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, UnicodeDecodeError):
        raise UnreadableFile("format", "the compressed file is damaged or cut short; fetch it again") from None


def _check_expansion(packed: int, unpacked: int) -> None:
    if unpacked > FREE_EXPANSION_BYTES + MAX_EXPANSION * packed:
        message = f"the file expands to over {MAX_EXPANSION} times its size, which is the limit; deliver it unpacked"
        raise UnreadableFile("limit", message)


def container(path: Path) -> str:
    """One of parquet, xlsx, zip, gzip and plain, by content."""
    with path.open("rb") as file:
        magic = file.read(5)
    if magic[:4] == b"PAR1" and not magic[4:].decode("latin-1").isprintable():
        return "parquet"
    if magic[:4] in _ZIP:
        with _archive_errors(), zipfile.ZipFile(path) as archive:
            _check_expansion(path.stat().st_size, sum(member.file_size for member in archive.infolist()))
            names = archive.namelist()
        for member, what in _OTHER_PACKAGES.items():
            if member in names:
                raise unread_format(what)
        return "xlsx" if "[Content_Types].xml" in names else "zip"
    return "gzip" if magic[:2] == b"\x1f\x8b" else "plain"


def _only_member(archive: zipfile.ZipFile) -> IO[bytes]:
    junk = ("__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini")
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not any(part in junk or part[:2] == "._" for part in member.filename.split("/"))
    ]
    if len(members) != 1:
        raise UnreadableFile("format", f"the zip holds {len(members)} files; expected one, so deliver each by itself")
    if members[0].flag_bits & 1 or members[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnreadableFile(
            "format", "the zip is encrypted, or packed by a method other than deflate; deliver it unpacked"
        )
    return archive.open(members[0])


def _line_end(data: bytes, before: int) -> int:
    """Where the last line that ends in `data[:before]` stops, or 0. A CRLF is never divided."""
    end = data.rfind(b"\n", 0, before) + 1
    end = data.rfind(b"\r", end, before) + 1 or end
    return end + (end > 0 and data[end - 1 : end + 1] == b"\r\n")


def with_line_feeds(data: bytes) -> bytes:
    """Every line ends in LF. CRLF is left among quotes, where no count of bytes depends on it."""
    if b"\r" in data and _has_lone_cr(data):
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    elif b"\r" in data and b'"' not in data:
        data = data.replace(b"\r", b"")
    return data if data.endswith(b"\n") else data + b"\n"


def _has_lone_cr(data: bytes) -> bool:
    codes = np.frombuffer(data, np.uint8)
    windows = (codes[start : start + WINDOW_BYTES + 1] for start in range(0, len(codes), WINDOW_BYTES))
    return data.endswith(b"\r") or any(((each[:-1] == ord("\r")) & (each[1:] != ord("\n"))).any() for each in windows)


class Lines:
    """Hands out blocks that end at a line end, and takes back what was not used. The byte order mark is dropped."""

    def __init__(self, file: IO[bytes], packed: IO[bytes] | None, encoding: str) -> None:
        self._file, self._packed, self._encoding = file, packed, encoding
        self._ended = False
        self._pending = b""
        is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
        self._decoder = None if is_utf8 else codecs.getincrementaldecoder(encoding)()
        self.start = self._read(8)
        for magic, what in _UNSUPPORTED.items():
            if self.start.startswith(magic):
                raise unread_format(what)
        if self.start.startswith(codecs.BOM_UTF8) and not is_utf8:
            raise self._undecodable(None)
        self._pending = self._transcode(self.start).removeprefix(codecs.BOM_UTF8)

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._pending

    def take(self, size: int, line: int, heading: bytes = b"") -> bytes:
        """About `size` bytes, or one line if that is longer. `line` is the number of the first, for messages.

        A `heading` is put in front of them here, which saves the caller a copy of the block.
        """
        parts, length = [self._pending], len(self._pending)
        while True:
            while length <= size and not self._ended:
                parts.append(self._transcode(self._read(max(size + 1 - length, 4096))))
                length += len(parts[-1])
            last = parts[-1]
            if (cut := len(last) if length <= size else _line_end(last, len(last) - (length - size))) or length <= size:
                break
            if len(parts) > 1:
                parts = [b"".join(parts)]
            elif size < MAX_ROW_BYTES:
                size *= 2
            else:
                raise UnreadableFile("limit", f"line {line} is over the limit of {MAX_ROW_BYTES >> 20} MiB", line)
        block, self._pending = b"".join([heading, *parts[:-1], memoryview(last)[:cut]]), last[cut:]
        if not block.isascii():
            try:
                block.decode()
            except UnicodeDecodeError as error:
                raise self._undecodable(line + len(block[len(heading) : error.start + 1].splitlines()) - 1) from None
        return block

    def __iter__(self) -> Iterator[bytes]:
        """Each line, with its end."""
        count = 0
        while some := self.take(1 << 20, count + 1).splitlines(keepends=True):
            count += len(some)
            yield from some

    def peek(self) -> bytes:
        """The first few thousand bytes, which are left to be taken."""
        if not self._ended:
            self._pending += self._transcode(self._read(1 << 12))
        return self._pending

    def pieces(self) -> Iterator[str]:
        """All the text, for a format in which line ends mean nothing."""
        decode = codecs.getincrementaldecoder("utf-8")().decode
        while not self.exhausted:
            data, self._pending = self._pending or self._transcode(self._read(thresholds.PIECE_BYTES)), b""
            try:
                yield decode(data, self._ended)
            except UnicodeDecodeError:
                raise self._undecodable(None) from None

    def put_back(self, data: bytes) -> None:
        self._pending = data + self._pending

    def _read(self, size: int) -> bytes:
        with _archive_errors():
            data = self._file.read(size)
        if self._packed:
            _check_expansion(self._packed.tell(), self._file.tell())
        self._ended = len(data) < size
        return data

    def _transcode(self, data: bytes) -> bytes:
        try:
            return self._decoder.decode(data, self._ended).encode() if self._decoder else data
        except UnicodeError:
            raise self._undecodable(None) from None

    def _undecodable(self, line: int | None) -> UnreadableFile:
        where = f"line {line}" if line else "the file"
        advice = 'set the right encoding under [file], such as encoding = "cp1252", "utf-16" or "utf-8"'
        return UnreadableFile("encoding", f"{where} is not {self._encoding} text; {advice}", line, self._encoding)


@contextmanager
def open_lines(path: Path, encoding: str) -> Iterator[Lines]:
    kind = container(path)
    with ExitStack() as stack:
        packed = stack.enter_context(path.open("rb"))
        file: IO[bytes] = packed
        with _archive_errors():
            if kind == "gzip":
                file = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=packed)))
            elif kind == "zip":
                file = stack.enter_context(_only_member(stack.enter_context(zipfile.ZipFile(packed))))
        yield Lines(file, packed if kind == "gzip" else None, encoding)
