"""Users' names as they are shown in a terminal, alone or in columns."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Users' text, without the control characters that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def aligned(rows: Sequence[Sequence[str]], are_figures: bool = False) -> list[str]:
    """The lines of a table. Its first column has the names, and figures in the others are aligned to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pad = str.rjust if are_figures else str.ljust
    return ["  ".join([row[0].ljust(widths[0]), *map(pad, row[1:], widths[1:])]).rstrip() for row in cells]
