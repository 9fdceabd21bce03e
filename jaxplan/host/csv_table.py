"""Finds the header of a CSV file and splits the rows below it into columns of text."""

import csv
import dataclasses
import difflib
import io
import itertools
import os
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

MAX_FILE_BYTES = 2**28
MAX_HEADER_LINE = 100
REQUIRED = ("state", "action", "next_state", "probability", "reward")

_SPELLINGS = {
    "state": "state idstatefrom 상태",
    "action": "action idaction 행동",
    "next_state": "nextstate idstateto 다음상태",
    "probability": "probability prob 확률",
    "reward": "reward 보상",
    "done": "done terminated 종료",
}
_COLUMN_BY_SPELLING = {word: name for name, words in _SPELLINGS.items() for word in words.split()}
_LIKE_DONE = ("done", "terminal", "terminated", "ends")
_LONGEST_HEADER = 2**16
_MOST_NUMBERS_REMEMBERED = 4096
_ROWS_AT_ONCE = 512  # Few enough to stay in the cache while they are turned into columns.


@dataclasses.dataclass(frozen=True)
class Column:
    """One column, in which cells that repeat share a text, so that it is parsed only once.

    Attributes:
        name: what the column holds.
        texts: the cells' texts, in order of first appearance.
        codes: `[rows]`, each row's index into `texts`.
        lines: `[rows]`, each row's line in the file.
    """

    name: str
    texts: list[str]
    codes: np.ndarray
    lines: np.ndarray

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        """Raises, naming the cell and its line, at the first row where `[rows]` `bad` holds."""
        if bad.any():
            row = np.argmax(bad)
            text = self.texts[self.codes[row]]
            cell = f"{self.name} {quote(text)}" if text else self.name
            raise ValueError(f"line {self.lines[row]}: {cell} {problem}")

    def blank(self) -> np.ndarray:
        """`[rows]`, whether the cell is empty."""
        return ~np.fromiter(map(bool, self.texts), bool, len(self.texts))[self.codes]

    def select(self, rows: np.ndarray) -> "Column":
        """The column with only the masked rows."""
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Column(self.name, [self.texts[code] for code in used], codes, self.lines[rows])


def quote(label: object) -> str:
    """A cell as it appears in messages, cut short if it is long."""
    return repr(f"{label[:60]}..." if isinstance(label, str) and len(label) > 60 else label)


def read_columns(path: str | os.PathLike[str], encoding: str) -> tuple[dict[str, Column], str]:
    """The file's known columns by name, without empty rows, and its separator."""
    # StringIO would hold four bytes for each character.
    stream = io.TextIOWrapper(io.BytesIO(_read_text(path, encoding).encode()), "utf-8", newline="")
    header_line, separator, header = _find_header(stream)
    positions = _positions(header, header_line)

    lines = array("i")
    rows = _rows(stream, separator, header, header_line, lines)
    known: dict[str, dict[str, int]] = {
        name: defaultdict(itertools.count().__next__) for name in positions
    }
    texts: dict[str, list[str]] = {name: [] for name in positions}
    codes = {name: array("i") for name in positions}
    while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        cells = list(zip(*chunk, strict=True))
        for name, position in positions.items():
            codes[name].extend(map(known[name].__getitem__, map(str.strip, cells[position])))
        for name in ("probability", "reward"):
            # Numbers this varied seldom repeat, and a large dictionary is slow to search.
            if len(known[name]) > _MOST_NUMBERS_REMEMBERED:
                texts[name].extend(known[name])
                known[name].clear()
    columns = {
        name: Column(name, [*texts[name], *known[name]], np.asarray(codes[name]), np.asarray(lines))
        for name in positions
    }
    empty = np.all([column.blank() for column in columns.values()], axis=0)
    if empty.all():
        raise ValueError(f"there are no transitions below the header on line {header_line}")
    if empty.any():
        columns = {name: column.select(~empty) for name, column in columns.items()}
    return columns, separator


def _read_text(path: str | os.PathLike[str], encoding: str) -> str:
    with open(path, "rb") as file:
        # A pipe reports no size, so the read has a limit too.
        too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
        data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    if too_large or len(data) > MAX_FILE_BYTES:
        raise ValueError(f"the file is past the limit of {MAX_FILE_BYTES / 2**20:g} MiB")
    advice = (
        "save the file as 'CSV UTF-8', or give its encoding (cp949 for Korean Excel's CSV, "
        "cp1252 for Western Excel's, utf-16 for 'Unicode text')"
    )
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"there is no text encoding called {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {encoding} text: {advice}") from None
    if "\0" in text:
        raise ValueError(f"the file is not {encoding} text: {advice}")
    # Byte-order marks and zero-width spaces are invisible, so they must not tell labels apart.
    text = text.replace("\ufeff", "").replace("\u200b", "")
    # The strict parser, needed to notice an unclosed quote, refuses spaces after a closed one.
    return re.sub(r'" +(?=[,;|\t\r\n]|$)', '"', text)


def _spelling(cell: str) -> str:
    """A header cell without case, punctuation or a unit in brackets."""
    return re.sub(r"[(\[][^()\[\]]*[)\]]|[\W_]", "", unicodedata.normalize("NFKC", cell).casefold())


def _find_header(stream: io.TextIOWrapper) -> tuple[int, str, list[str]]:
    """Reads up to the first line that names every required column under some separator."""
    separators = ",;\t| "
    nearest: tuple[set[str], int] = (set(), 0)
    for number in range(1, MAX_HEADER_LINE + 1):
        line = stream.readline(_LONGEST_HEADER)
        if declared := re.match(r'"?sep=(\W)', line.rstrip("\r\n"), re.IGNORECASE):
            separators = declared[1] + separators
        for separator in separators.replace('"', ""):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            found = {_COLUMN_BY_SPELLING.get(_spelling(cell), "") for cell in cells} & {*REQUIRED}
            if len(found) == len(REQUIRED):
                return number, separator, cells
            if len(found) > len(nearest[0]):
                nearest = (found, number)
    found, number = nearest
    wanted = f"the columns {', '.join(REQUIRED)}"
    if len(found) < 2:
        raise ValueError(f"no header in the first {MAX_HEADER_LINE} lines names {wanted}")
    missing = " or ".join(name for name in REQUIRED if name not in found)
    raise ValueError(f"line {number}: the header has no {missing} column; it needs {wanted}")


def _positions(header: list[str], line: int) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, cell in enumerate(header):
        name = _COLUMN_BY_SPELLING.get(_spelling(cell))
        if name and positions.setdefault(name, position) != position:
            raise ValueError(
                f"line {line}: columns {positions[name] + 1} and {position + 1} both hold {name}"
            )
    for cell in () if "done" in positions else header:
        # Ignoring a misnamed done column would give plausible but wrong values.
        if difflib.get_close_matches(_spelling(cell), _LIKE_DONE, cutoff=0.75):
            raise ValueError(
                f"line {line}: call the column {quote(cell)} 'done' if it marks the transitions "
                "that end the episode, or else 'note'"
            )
    return positions


def _rows(
    stream: io.TextIOWrapper, separator: str, header: list[str], line: int, lines: "array[int]"
) -> Iterator[list[str]]:
    """Rows with one cell for each column up to the last named one. Appends to `lines`."""
    width = max(position for position, cell in enumerate(header, 1) if cell.strip())
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
    first = line = line + 1
    try:
        for row in reader:
            if len(row) != width:
                if len(row) == 1 and row[0].startswith("#"):
                    row = []
                if surplus := "".join(row[width:]).strip():
                    raise ValueError(
                        f"line {line}: {quote(surplus)} lies beyond the header's {width} columns; "
                        f"name its column, or put quotes round a cell that holds {separator!r}"
                    )
                row = row[:width] + [""] * (width - len(row))
            lines.append(line)
            line = first + reader.line_num
            yield row
    except csv.Error as error:
        raise ValueError(f"line {line}: a quote is unclosed or misplaced ({error})") from None
