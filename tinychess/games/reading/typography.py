"""Replace the symbols of word processors, figurines and annotators with their ASCII equivalents."""

import re

from tinychess.games.reading.characters import BLANKS

_REPLACEMENTS = {"\ufeff": "", "\u200b": "", "½": "1/2", "…": "...", "†": "+", "‡": "#"}
_REPLACEMENTS |= dict.fromkeys("\u201c\u201d\u2033", '"') | dict.fromkeys("\u2018\u2019\u2032", "'")
_REPLACEMENTS |= dict(zip("♔♕♖♗♘♙♚♛♜♝♞♟", "KQRBNP" * 2, strict=True)) | {"\ufe0e": "", "\ufe0f": ""}
_SPACES = [0xA0, 0x202F, *range(0x2000, 0x200B)]
# Annotation symbols: the Unicode blocks of arrows, operators and shapes, and the characters of ChessBase's font.
_SYMBOLS = [*range(0x2190, 0x2400), *range(0x25A0, 0x2600), *range(0x27C0, 0x2800), *range(0x2900, 0x2C00)]
_SYMBOLS += map(ord, "±‼⁇⁈⁉Δ«»°²³µ™ƒ„÷©")
_REPLACEMENTS |= dict.fromkeys(map(chr, _SPACES + _SYMBOLS), " ")
_REPLACEMENTS |= dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
_EM_DASH = "\u2014"
_MULTIPLICATION_SIGN = "\xd7"
_REPLACEMENTS |= {_EM_DASH: "-", _MULTIPLICATION_SIGN: "x"}

_ASCII_BY_SYMBOL = {symbol.encode(): replacement.encode() for symbol, replacement in _REPLACEMENTS.items()}
# Windows-1252 writes these as single bytes that cannot start a UTF-8 character.
_SINGLE_BYTES = {symbol.encode("cp1252"): _REPLACEMENTS[symbol].encode() for symbol in "\xa0½±…\u2013" + _EM_DASH}
_EM_DASHES = (_EM_DASH.encode(), _EM_DASH.encode("cp1252"))
_ASCII_BY_SYMBOL |= _SINGLE_BYTES

# One pattern for each first byte, because searching for a single byte is fast and most blocks have none of them.
_PATTERNS = {first_byte: re.compile(bytes([first_byte]) + rb"[\x80-\xbf]{2}") for first_byte in b"\xe2\xef"}
_PATTERNS |= {first_byte: re.compile(bytes([first_byte]) + rb"[\x80-\xbf]") for first_byte in b"\xc2\xc6\xce"}
_PATTERNS[0xC3] = re.compile(rb"\xc3(?:\xb7|\x97(?<=\w..)(?=[a-h][1-8]))")
_PATTERNS |= {
    byte[0]: re.compile(byte + rb"(?<![\xc2-\xf4].)(?<![\xe0-\xf4][\x80-\xbf].)", re.DOTALL) for byte in _SINGLE_BYTES
}


def _replace_symbol(match: re.Match[bytes]) -> bytes:
    if match[0] in _EM_DASHES:
        previous_byte = match.string[match.start() - 1 : match.start()]
        next_byte = match.string[match.end() : match.end() + 1]
        if not previous_byte.strip(BLANKS + b".") and not next_byte.strip():
            return b"--"  # a free-standing em dash is an autocorrected null move
    return _ASCII_BY_SYMBOL.get(match[0], match[0])


def normalize_text(block: bytes) -> bytes:
    """Return `block` with LF line endings and with ASCII instead of typographic symbols."""
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if block.isascii():
        return block
    for first_byte, pattern in _PATTERNS.items():
        if first_byte in block:
            block = pattern.sub(_replace_symbol, block)
    return block
