"""Tables that share a screen. They fit 80 columns, and give more to names."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from oxcart._cli import text

_NARROWEST_NAME = 8


class Table:
    """A column of names, and then figures. Widths are fixed, so that nothing jumps."""

    def __init__(self, title: str, *columns: tuple[str, int]) -> None:
        self._title = title
        self._columns = columns
        self.rows: list[tuple[str, Sequence[str], str]] = []

    def add(self, name: str, *cells: str, style: str = "") -> None:
        self.rows.append((text.printable(name), cells, style))

    def add_problem(self, name: str, problem: str) -> None:
        """Its text takes the place of the figures."""
        self.rows.append((text.printable(name), text.printable(problem), "bold red"))

    def lines(self, width: int, most_rows: int) -> list[Text]:
        room = width - sum(abs(column_width) + 1 for _, column_width in self._columns)
        longest = max(cell_len(name) for name, _, _ in [(self._title, (), ""), *self.rows])
        name_width = max(min(room, max(longest, 80 - (width - room))), _NARROWEST_NAME)
        shown = self.rows if len(self.rows) <= most_rows else self.rows[: most_rows - 1]
        heading = self._title, [heading for heading, _ in self._columns], "reverse"
        lines = [self._line(name_width, *row) for row in (heading, *shown)]
        if hidden := len(self.rows) - len(shown):
            lines.append(Text(f"and {hidden} more", "dim"))
        return [Text(), *lines]

    def _line(self, name_width: int, name: str, cells: Sequence[str], style: str) -> Text:
        line = Text(name, style)
        line.truncate(name_width, overflow="ellipsis", pad=True)
        if isinstance(cells, str):
            return line.append(" " + cells)
        for cell, (_, width) in zip(cells, self._columns, strict=True):
            line.append(" " + (cell.rjust(width) if width > 0 else cell.ljust(-width)))
        return line


def lay_out(summary: list[Text], tables: Sequence[Table], width: int, height: int) -> list[Text]:
    """It leaves out empty tables, and cuts the longest ones short."""
    tables = [table for table in tables if table.rows]
    lines = list(summary)
    left = height - len(lines) - 2 * len(tables)
    shares = {}
    for index, table in enumerate(sorted(tables, key=lambda table: len(table.rows))):
        shares[table] = min(len(table.rows), max(left // (len(tables) - index), 1))
        left -= shares[table]
    for table in tables:
        lines += table.lines(width, shares[table])
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines
