"""Excel's .xlsx files, as rows of text."""

import io
import warnings
import zipfile
from typing import Any

from selfcond.errors import SelfcondError
from selfcond.io.reading import PathLike, check_row_count, check_unpacked_size, plain_newlines, read_bytes

Sheet = list[list[str]]  # from row 1, each up to its last filled cell


def read_sheets(path: PathLike, max_bytes: int, max_rows: int) -> dict[str, Sheet]:
    """The sheets that are not hidden, by name. A formula gives the value that was saved with it."""
    import openpyxl  # slow to import, and no other format needs it

    data = io.BytesIO(read_bytes(path, max_bytes=max_bytes))
    try:
        unpacked = sum(part.file_size for part in zipfile.ZipFile(data).infolist())
        check_unpacked_size(path, unpacked, max_bytes)
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it would not save
            book = openpyxl.load_workbook(data, read_only=True, data_only=True, keep_links=False)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            return _cells(path, visible, max_bytes, max_rows)
    except (SelfcondError, MemoryError):
        raise
    except Exception as error:  # the library passes on whatever its zip and XML readers raise
        raise SelfcondError(
            f"{path} is cut short, locked by a password or not a workbook; save it again as .xlsx or .csv"
        ) from error


def _cells(path: PathLike, sheets: list[Any], max_bytes: int, max_rows: int) -> dict[str, Sheet]:
    from openpyxl.utils.escape import unescape

    found: dict[str, Sheet] = {}
    size = 0  # a workbook stores a repeated text once, and an empty cell not at all
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs state too few rows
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
