"""Keeping users' text from steering whatever shows it: a terminal, a CI runner, a page or an XML parser."""

import re

# What XML forbids, what a page would swallow, and what would turn the text after it round.
_UNFIT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_PLAIN = bytes(code for code in range(128) if not _UNFIT.match(chr(code)))
_COLOURS = re.compile(r"\x1b\[[0-9;:]*m")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;:?]*[A-Za-z]")
# GitHub obeys `::` at the start of a line, and `##[` anywhere in it, as Azure does `##vso[`.
_CI_COMMAND = re.compile(r"^[^\S\n]*::|##(?:vso|teamcity)?\[", re.MULTILINE)


def visible(text: str, keep: str = "") -> str:
    """The text with its control characters, other than line feeds and tabs, spelled out as Python does."""
    # Taking the plain characters out first is far quicker than the pattern, which counts for a long log.
    rest = text.encode(errors="surrogatepass").translate(None, _PLAIN).decode(errors="surrogatepass")
    if not _UNFIT.search(rest):
        return text
    return _UNFIT.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def without_colours(text: str) -> str:
    return _TERMINAL_CODES.sub("", text)


def printable(text: str, *, several_lines: bool = False) -> str:
    """The text for a terminal or a CI log. Unless it may have `several_lines`, line feeds and tabs are spelled out."""
    if not text.isprintable():
        text = visible(_COLOURS.sub("", text))
        if not several_lines:
            text = text.replace("\n", r"\n").replace("\t", r"\t")
    if "::" in text or "##" in text:
        text = _CI_COMMAND.sub(lambda found: f"{found[0][:-1]}\\{found[0][-1]}", text)
    return text
