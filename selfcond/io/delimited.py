"""Reading CSV, TSV and .xlsx files as people and spreadsheets save them."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from selfcond.errors import SelfcondError
from selfcond.io.reading import (
    MAX_BYTES,
    MAX_ROWS,
    PathLike,
    check_row_count,
    check_unpacked_size,
    excerpt,
    plain_newlines,
    read_bytes,
    read_text,
    some,
    suffix_of,
)

_Sheet = list[list[str]]  # These are the rows from row 1 on, each up to its last filled cell.
MAX_TITLE_LINES = 50
DELIMITERS = ",\t;|"
_LINE = re.compile(r".*\n|.+")  # As in reading.py, only a line feed ends a line.
_DECLARED = re.compile(r'(?i)"?sep=(.)')  # Excel declares a delimiter with this line.
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])')


class MissingColumnError(SelfcondError):
    """A required column is missing. A caller may add its options for column names to the message."""


@dataclass(frozen=True)
class Table:
    """The cells of a delimited file, as written, by column."""

    columns: dict[str, list[str]]  # keyed by normalise_header of the column's name
    lines: list[int]  # the line on which each row starts, counted from 1
    delimiter: str
    preamble: list[str]  # the lines above the header


def read_rows(
    path: PathLike,
    required: Sequence[str],
    *,
    max_bytes: int = MAX_BYTES,
    max_rows: int = MAX_ROWS,
    text: str | None = None,
) -> Table:
    """Read the table under the first line that names every `required` column. Blank rows are skipped.

    A caller that has already read the file passes its `text`, because a pipe can be read only once.
    """
    if suffix_of(path) == ".xlsx":
        header, preamble, rows = _open_workbook(path, required, max_bytes, max_rows)
    else:
        text = text or read_text(path, max_bytes=max_bytes)
        header = _find_header(path, _text_headers(text), required)
        preamble = text[: header.end].split("\n")[: header.number - 1]
        rows = _rows(path, text[header.end :], header)
    above = [line for line in preamble if line.strip() and not _DECLARED.match(line)]
    if above and len(required) == 1 and not header.is_unlike_prose:
        raise SelfcondError(
            f"{path}, line {header.number}: {excerpt(header.line)} may be the header or just another row; "
            f"make the header, with the column {required[0]}, the first line"
        )
    for name in required:
        if header.names.count(name) > 1:
            raise SelfcondError(f"{path}, line {header.number}: two columns are named {name}; rename one")
    columns: dict[str, list[str]] = {name: [] for name in header.names if name}
    targets = [(cells, header.names.index(name)) for name, cells in columns.items()]
    width = len(header.names)
    lines = []
    for number, row in rows:
        # Joined files repeat the header. In a single column, the same word may be one of the texts.
        if (width > 1 and row == header.cells) or not "".join(row).strip():
            continue
        if len(row) < width:
            raise SelfcondError(
                f"{path}, line {number}: the row has {len(row)} of the header's {width} cells; "
                "the file is cut short or a cell is missing, so complete or remove the row"
            )
        if len(row) > width and "".join(row[width:]).strip():
            raise SelfcondError(
                f"{path}, line {number}: the row has {len(row)} cells and the header {width}; "
                f"put double quotes around text that holds {header.delimiter!r}"
            )
        for cells, index in targets:
            cells.append(row[index])
        lines.append(number)
        check_row_count(path, len(lines), max_rows)
    if not lines:
        raise SelfcondError(f"{path} has a header and no rows; check that it was saved in full")
    return Table(columns, lines, header.delimiter, preamble)


def has_header(path: PathLike, required: Sequence[str]) -> bool:
    text = read_text(path)
    try:
        _find_header(path, _text_headers(text), required)
    except SelfcondError:
        return False
    return True


def starts_as_table(text: str, column: str) -> bool:
    """Whether the text has what is plainly a header with this column, and the next line has cells too.

    Only a header with tabs may stand under a title, since any line of a list of texts may hold commas.
    """
    text = text.lstrip("\n")
    return any(
        column in header.names
        and header.is_unlike_prose
        and (header.number == 1 or header.delimiter == "\t")
        and header.delimiter in text[header.end :].lstrip("\n").partition("\n")[0]
        for header in _text_headers(text)
    )


def normalise_header(name: str) -> str:
    """`" On Mean"` and `"on-mean"` are both `"on_mean"`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


@dataclass(frozen=True)
class _Header:
    line: str
    number: int
    end: int  # where the rows begin in the text
    delimiter: str
    cells: list[str]

    @cached_property
    def names(self) -> list[str]:
        """The normalised names, up to the last column that has one."""
        names = [normalise_header(cell) for cell in self.cells]
        while names and not names[-1]:
            names.pop()
        return names

    @property
    def is_unlike_prose(self) -> bool:
        """Whether the line has several cells, without the space that follows a comma in a sentence."""
        return len(self.cells) > 1 and (self.delimiter == "\t" or self.delimiter + " " not in self.line)


def _find_header(path: PathLike, candidates: Iterable[_Header], required: Sequence[str]) -> _Header:
    """Return the first candidate that has every column. If none has, the error shows the closest one."""
    missing, nearest, best = list(required), "", (0, 0)
    for header in candidates:
        names = header.names
        absent = [name for name in required if name not in names]
        if not absent:
            return header
        if (likeness := (len(required) - len(absent), min(sum(map(bool, names)), 2))) > best:
            missing, nearest, best = absent, header.line, likeness
    raise MissingColumnError(
        f"{path} has no {' or '.join(missing)} column (found {excerpt(nearest, 200)}); "
        f"give it a header line with the columns {', '.join(required)}"
    )


def _text_headers(text: str) -> Iterator[_Header]:
    """Yield each of the first lines split by each delimiter.

    The header decides the delimiter, since rows of sentences are full of commas and semicolons.
    """
    declared = _DECLARED.match(text)
    delimiters = (declared.group(1).strip('"') if declared else "") + DELIMITERS
    for number, found in enumerate(islice(_LINE.finditer(text), MAX_TITLE_LINES + 1), 1):
        line = found.group().rstrip("\n")
        for delimiter in delimiters if len(line) <= csv.field_size_limit() else "":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "))
            yield _Header(line, number, found.end(), delimiter, cells)


def _open_workbook(
    path: PathLike, required: Sequence[str], max_bytes: int, max_rows: int
) -> tuple[_Header, list[str], Iterator[tuple[int, list[str]]]]:
    """Find the one sheet with the columns. Return its header, the lines above it and its numbered rows."""
    sheets = _read_sheets(path, max_bytes, max_rows + MAX_TITLE_LINES)
    tables = {
        name: sheet
        for name, sheet in sheets.items()
        if any(set(required) <= set(header.names) for header in _sheet_headers(sheet))
    }
    if len(tables) > 1:
        raise SelfcondError(
            f"{path} has the columns {', '.join(required)} on several sheets ({some(list(tables))}); "
            "hide all but one, or save each as a file"
        )
    header = _find_header(path, (h for s in (tables or sheets).values() for h in _sheet_headers(s)), required)
    (sheet,) = tables.values()
    width = len(header.cells)  # A note beside the table is ignored.
    rows = ((row + [""] * width)[:width] for row in sheet[header.number :])
    return header, [",".join(row) for row in sheet[: header.number - 1]], enumerate(rows, header.number + 1)


def _read_sheets(path: PathLike, max_bytes: int, max_rows: int) -> dict[str, _Sheet]:
    """Return the visible sheets by name. A formula gives the value that was saved with it."""
    import openpyxl  # It is slow to import, and no other format needs it.

    data = io.BytesIO(read_bytes(path, max_bytes=max_bytes))
    try:
        unpacked = sum(part.file_size for part in zipfile.ZipFile(data).infolist())
        check_unpacked_size(path, unpacked, max_bytes)
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles that it cannot save.
            book = openpyxl.load_workbook(data, read_only=True, data_only=True, keep_links=False)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            return _cells(path, visible, max_bytes, max_rows)
    except (SelfcondError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise SelfcondError(
            f"{path} is cut short, locked by a password or not a workbook; save it again as .xlsx or .csv"
        ) from error


def _cells(path: PathLike, sheets: list[Any], max_bytes: int, max_rows: int) -> dict[str, _Sheet]:
    from openpyxl.utils.escape import unescape

    found: dict[str, _Sheet] = {}
    size = 0  # The file's size is not a guide, since a workbook stores a repeated text only once.
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs state too few rows.
        rows = found[sheet.title] = []
        for values in sheet.iter_rows(values_only=True):
            row = ["" if value is None else plain_newlines(unescape(str(value))) for value in values]
            while row and not row[-1]:
                row.pop()
            rows.append(row)
            size += len(row) + sum(map(len, row))
            check_unpacked_size(path, size, max_bytes)
            if row:
                check_row_count(path, len(rows) - 1, max_rows)
    return found


def _sheet_headers(sheet: _Sheet) -> Iterator[_Header]:
    for number, row in enumerate(sheet[: MAX_TITLE_LINES + 1], 1):
        if len(line := ",".join(row)) <= csv.field_size_limit():
            yield _Header(line, number, 0, ",", row)


def _rows(path: PathLike, body: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with the number of the line that it starts on."""
    literal = header.delimiter == "\t" and '"' not in header.line and _quotes_are_literal(body)
    reader = csv.reader(
        (found.group() for found in _LINE.finditer(body)),
        # A single column has no delimiter, so its commas need no quotes. No text holds a NUL.
        delimiter=header.delimiter if len(header.cells) > 1 else "\0",
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        # A space after the delimiter belongs to the sentence, unless the header is spaced that way too.
        skipinitialspace=header.line.count(header.delimiter + " ") >= max(len(header.names) - 1, 1),
        strict=True,
    )
    number = header.number + 1
    try:
        for row in reader:
            yield number, row
            number = header.number + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = (
                f"a cell is longer than {csv.field_size_limit():,} characters; close its quote or shorten it"
            )
        elif "end of data" in str(error):
            cause = "a double quote is never closed; close it, or save the file again if it is cut short"
        else:
            cause = 'text follows a closing quote; quote the whole cell and double the quotes inside it ("")'
        raise SelfcondError(f"{path}, line {number}: {cause}") from error


def _quotes_are_literal(body: str) -> bool:
    """Whether a TSV body was joined with tabs as it stood, rather than quoted as a spreadsheet quotes it.

    A spreadsheet leaves no quote outside a quoted cell. A "cell" that holds both a tab and a line break is
    taken for rows that lie between two sentences' quotes.
    """
    quotes = body.count('"')
    if quotes:
        for found in _QUOTED_CELL.finditer(body):
            cell = found.group()
            if "\t" in cell and "\n" in cell:
                return True
            quotes -= cell.count('"')
    return quotes > 0
