"""From a file, compressed or not, to blocks of whole lines."""

import codecs
import io
from collections.abc import Generator, Iterator
from importlib import import_module
from pathlib import Path
from typing import IO, cast

from fieldfit.errors import InputError
from fieldfit.tables.names import select_member
from fieldfit.tables.options import ReadOptions

BLOCK_SIZE = 2**22  # bytes
_ENCODING_SAMPLE_SIZE = 2**16
_MAX_LINE_SIZE = 2**26
_MAX_QUOTED_CELL_SIZE = 2**16
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # by preference
_MODULE_BY_SIGNATURE = {
    b"\x1f\x8b": "gzip",
    **{b"BZh%d1AY" % level: "bz2" for level in range(1, 10)},
    b"\xfd7zXZ": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd",
}


def open_decompressed(path: Path, options: ReadOptions) -> IO[bytes]:
    """Open the content of a plain or compressed file, or of a member of a zip archive."""
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"PK\x03\x04"):
        from zipfile import ZipFile

        with ZipFile(path) as archive:
            names = [n for n in archive.namelist() if not n.startswith("__MACOSX") and n[-1] != "/"]
            return archive.open(
                select_member(str(path), dict.fromkeys(names, ()), (), options.path)
            )
    for signature, module in _MODULE_BY_SIGNATURE.items():
        if start.startswith(signature):
            return cast(IO[bytes], import_module(module).open(path))
    return path.open("rb")


def iter_text_blocks(path: Path, options: ReadOptions) -> Generator[str]:
    """Yield the text of a file in blocks of any length, with `\\n` for every line break."""
    decoder = codecs.getincrementaldecoder(options.encoding)() if options.encoding else None
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with open_decompressed(path, options) as stream:
            while block := stream.read(BLOCK_SIZE):
                if decoder is None and not block.isascii():
                    block += stream.read(_ENCODING_SAMPLE_SIZE)
                    decoder = codecs.getincrementaldecoder(_detect_encoding(block))()
                yield newlines.decode(decoder.decode(block) if decoder else block.decode())
        yield newlines.decode(decoder.decode(b"", final=True) if decoder else "", final=True)
    except UnicodeError:
        expected = options.encoding or "UTF-8, UTF-16 or Windows-1252"
        raise InputError(f"{path} is not text in {expected}. Set read.encoding.") from None


def _detect_encoding(block: bytes) -> str:
    from charset_normalizer import from_bytes

    # The sample starts at the first non-ASCII byte, and ends at a character boundary.
    sample = block.lstrip(bytes(range(128)))
    end = _ENCODING_SAMPLE_SIZE - 4
    while sample[end - 1 : end] > b"\x7f":
        end += 2
    matches = from_bytes(sample[:end], cp_isolation=_ENCODINGS, threshold=100)
    return min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")


def iter_line_blocks(blocks: Iterator[str], footer_line_count: int = 0) -> Iterator[str]:
    """Regroup `blocks` into whole lines outside quotes, without a byte-order mark or a footer."""
    text = next(blocks, "").removeprefix("\ufeff")
    for block in filter(None, blocks):
        # Keep the footer and the line above it for the last block.
        end = len(text.rstrip())
        for _ in range(footer_line_count + 1):
            end = max(text.rfind("\n", 0, end), 0)
        quote_count = text.count('"', 0, end) if '"' in text else 0
        if quote_count % 2:  # the break is inside a quoted cell, or a quote is part of a label
            end = _find_unquoted_break(text, end)
        if not end and len(text) > _MAX_LINE_SIZE:
            raise ValueError(f"a line or the footer has over {_MAX_LINE_SIZE:,} characters")
        if end:
            yield text[: end + 1]
        text = text[end + 1 if end else 0 :] + block
    if footer_line_count:
        lines = text.rstrip().rsplit("\n", footer_line_count)
        text = lines[0] if len(lines) > footer_line_count else ""
    yield text + "\n"


def _find_unquoted_break(text: str, end: int) -> int:
    """Return the last line break that an even number of quotes precedes, or `end` if far away."""
    position, quote_count = end, 0
    while quote_count % 2 == 0 and position > max(end - _MAX_QUOTED_CELL_SIZE, 0):
        start = max(text.rfind("\n", 0, position), 0)
        quote_count += text.count('"', start, position)
        position = start
    return position if quote_count % 2 else end
