"""Open the files and datasets that `--data` names, and give their rows with the place of each.

pyarrow reads Parquet and unpacks compressed files, and `datasets` reads datasets. JSON and CSV go through Python's
own parsers, because pyarrow's change text without a word: they turn "2024-01-01" into a time, give every tool call
the arguments of all others, drop stray quotes, and read all that follows an unclosed quote as one cell.
"""

import csv
import glob
import io
import json
import os
import re
import resource
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TextIO

import psutil
import pyarrow
import torch

from shardwise.base.errors import Error, describe
from shardwise.cluster.memory import free_bytes
from shardwise.tools.finetune.records import Record, Text, column_name, has_layout, record_of
from shardwise.tools.finetune.settings import FORMATS, Settings

LONGEST_RECORD = 2**26  # characters
PASSAGE = 2**20  # characters of plain text that are read at once
BYTES_PER_JSON_CHARACTER = 8  # while a document is parsed as a whole
ROWS_ABOVE_HEADER = 20
BLANK = " \t\r\n\f\v\ufeff"
SUFFIXES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **{".parquet": "parquet", ".csv": "csv", ".tsv": "tsv"},
}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_VALUE_START = re.compile(r"[^\s\ufeff]")

Rows = Iterator[tuple[str, Any]]


def records(sources: Sequence[str], settings: Settings, unused: set[str]) -> Iterator[Record]:
    """The records of all sources, in order. The names of the columns that nothing reads are added to `unused`."""
    for source in chain.from_iterable(map(_matches, sources)):
        is_empty = True
        try:
            for place, row in _rows(source, settings):
                if record := row if isinstance(row, Text) else record_of(place, row, settings, unused):
                    is_empty = False
                    yield record
        except (OSError, UnicodeError, pyarrow.ArrowException) as error:
            raise Error(f"cannot read {source} ({describe(error)}); check the file") from error
        if is_empty:
            raise Error(f"{source} has no text; check the data")


def located(source: str) -> str:
    """A name that finds the source from any working folder."""
    return os.path.realpath(source) if os.path.exists(source) or glob.glob(source) else source


def _matches(source: str) -> list[str]:
    return [source] if os.path.exists(source) else sorted(glob.glob(source, recursive=True)) or [source]


def _rows(source: str, settings: Settings) -> Rows:
    stem, suffix = os.path.splitext(source.lower())
    codec = _CODECS.get(suffix)
    named = SUFFIXES.get(os.path.splitext(stem)[1] if codec else suffix)
    if not os.path.isfile(source):
        is_name = not named and not os.path.exists(source) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
        if not (is_name or os.path.isdir(source)):
            raise Error(f"the data file {source} is missing, or is no regular file; check the path")
        yield from _dataset(source, settings)
        return
    kind = settings.format or named
    if kind is None:
        raise Error(
            f"the name of {source} does not say what it holds; add --format with one of {', '.join(FORMATS)}"
        )
    if kind == "parquet":
        yield from _parquet(source)
        return
    # A byte that is no UTF-8 is kept as a surrogate, so that the error can name its record.
    with io.TextIOWrapper(pyarrow.input_stream(source, codec), "utf-8-sig", "surrogateescape") as file:
        yield from _READERS[kind](file, source, settings)


def _lines(file: TextIO, path: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_RECORD + 1), ""), 1):
        if "\0" in line:
            raise Error(f"{path}, line {number}: it is binary or UTF-16, not UTF-8; save the file as UTF-8")
        if len(line) > LONGEST_RECORD and not line.startswith("["):
            raise Error(
                f"{path}, line {number}: it is longer than {LONGEST_RECORD:,} characters, "
                "which is the limit for a record; divide it"
            )
        yield line


def _json(file: TextIO, path: str, _: Settings) -> Rows:
    """JSON Lines are streamed. A file that starts with anything else, such as an array, is parsed as a whole."""
    is_first = True
    for number, line in enumerate(_lines(file, path), 1):
        if not line.strip(BLANK):
            continue
        if is_first and not _is_object(line):
            yield from _json_document("\n" * (number - 1) + line, file, path)
            return
        is_first = False
        try:
            yield f"{path}, line {number}", json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise _not_json(f"{path}, line {number}", error) from None


def _is_object(line: str) -> bool:
    try:
        return line.lstrip(BLANK).startswith("{") and json.loads(line.lstrip("\ufeff")) is not None
    except (ValueError, RecursionError):
        return False


def _json_document(start: str, file: TextIO, path: str) -> Rows:
    blocks, size = [start], len(start)
    while block := file.read(LONGEST_RECORD):
        blocks.append(block)
        size += len(block)
        check_room(
            size * BYTES_PER_JSON_CHARACTER,
            f"{path} does not have one record on each line, so it is read as a whole, which",
            "convert it to JSON Lines or Parquet",
        )
    text, end, line, counted = "".join(blocks), 0, 1, 0
    blocks.clear()
    while match := _VALUE_START.search(text, end):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        try:
            value, end = json.JSONDecoder().raw_decode(text, match.start())
        except (ValueError, RecursionError) as error:
            raise _not_json(f"{path}, line {getattr(error, 'lineno', line)}", error) from None
        if isinstance(value, list):
            yield from ((f"{path}, record {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _not_json(place: str, error: Exception) -> Error:
    if isinstance(error, json.JSONDecodeError):
        return Error(f"{place}: it is not JSON: {error.msg} at column {error.colno}; correct that line")
    return Error(f"{place}: it is nested too deeply, or has too long a number; correct that line")


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _has_spaces(cells: Sequence[str]) -> bool:
    return any(cell.startswith(" ") for cell in cells[1:])


def _header(lines: Sequence[str], separators: str, settings: Settings) -> tuple[int, str] | None:
    """The index of the first line that names the columns of a record, and what separates them."""
    for index, line in enumerate(lines):
        for separator in separators:
            if len(line) < 2**16 and has_layout(_cells(line, separator), settings):
                return index, separator
    return None


def _refuse_records_above(lines: Sequence[str], separator: str, is_spaced: bool, path: str) -> None:
    """The last line is the header, which sorting may have moved down.

    A line with a space after its commas is a title, unless the table `is_spaced` too.
    """
    *above, names = (_cells(line, separator) for line in lines)
    for number, cells in enumerate(above, 1):
        is_full = 1 < len(cells) == len(names) and all(cell.strip(BLANK) for cell in cells)
        if is_full and (is_spaced or not _has_spaces(cells)):
            raise Error(
                f"{path}, line {number}: it looks like a record, but lies above the header in line {len(lines)}; "
                "move it below the header, or delete it"
            )


def _table(file: TextIO, path: str, settings: Settings, separators: str) -> Rows:
    lines = _lines(file, path)
    top = list(islice(lines, ROWS_ABOVE_HEADER))
    if (header := _header(top, separators, settings)) is None:
        first = next((line.strip() for line in top if line.strip(BLANK)), "")
        raise Error(
            f"{path} has no header with the columns of a record, and starts with {first[:80]!r}; "
            "add a header, or name the columns as in --column text=NAME or --column prompt=NAME"
        )
    skipped, separator = header
    csv.field_size_limit(LONGEST_RECORD)
    is_spaced = f"{separator} " in top[skipped] and not re.search(f"[{separator}][^ ]", top[skipped])
    below = (_cells(line, separator) for line in top[skipped + 1 :] if len(line) < 2**16)
    are_spaced = [_has_spaces(cells) for cells in below if len(cells) > 1]
    _refuse_records_above(
        top[: skipped + 1], separator, is_spaced or 2 * sum(are_spaced) > len(are_spaced), path
    )
    reader = csv.reader(
        chain(top[skipped:], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True
    )
    number = skipped + 1
    try:
        names = next(reader)
        if len(set(named := [name for name in map(column_name, names) if name])) < len(named):
            raise csv.Error("two columns have the same name")
        number = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip(BLANK) for cell in cells) and cells != names:  # joined files repeat the header
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise csv.Error(f"it has {len(cells)} cells, and the header has {len(names)}")
                yield f"{path}, line {number}", dict(zip(names, cells, strict=False))
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise Error(
            f"{path}, line {number}: {error}; put quotes around each cell that holds a separator or a quote, "
            "and double the quotes inside it"
        ) from None


def _checked_text(text: str, path: str, line: int) -> str:
    if match := re.search("[\0\ud800-\udfff]", text):
        line += text.count("\n", 0, match.start())
        raise Error(f"{path}, line {line}: it is not UTF-8 text; save the file as UTF-8")
    return text


def _text(file: TextIO, path: str, settings: Settings) -> Rows:
    """The file is one document, which comes in passages that end with a line."""
    passages = iter(lambda: file.read(PASSAGE) + file.readline(PASSAGE), "")
    line, passage = 1, next(passages, "")
    top = _checked_text(passage, path, line).strip(BLANK).split("\n", ROWS_ABOVE_HEADER)[:ROWS_ABOVE_HEADER]
    header = _header(top[:1], ",;\t", settings)
    if not settings.format and (re.match(r'\[?\s*{\s*"', "".join(top)) or (header and header[1] in top[0])):
        raise Error(
            f"{path} looks like {'a table' if header else 'JSON'}, and is named like plain text; "
            f"add --format {'csv' if header else 'json'} or --format text"
        )
    opens = True
    while passage:
        following = next(passages, "")
        text = _checked_text(passage, path, line)
        text = text.lstrip("\n") if opens else text
        text = text if following else text.rstrip(BLANK)
        if text.strip(BLANK) or not opens:
            place = f"{path}, line {line}"
            yield place, Text(place, text, opens, closes=not following)
            opens = False
        line, passage = line + passage.count("\n"), following


def _text_lines(file: TextIO, path: str, settings: Settings) -> Rows:
    """Each line is a document. Taken verbatim, it keeps its line break and gets no special token."""
    number = 1
    while line := file.readline(PASSAGE if settings.verbatim else LONGEST_RECORD):
        place = f"{path}, line {number}"
        if _checked_text(line, path, number).strip(BLANK):
            if settings.verbatim:
                is_last = len(line) < PASSAGE and not line.endswith("\n")
                yield place, Text(place, line + "\n" * is_last, opens=False, closes=False)
            else:
                yield place, Text(place, line.removesuffix("\n"))
        number += line.endswith("\n")


def _parquet(path: str) -> Rows:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(256))
        yield from ((f"{path}, row {number}", _without_nulls(row)) for number, row in enumerate(rows, 1))


def _dataset(name: str, settings: Settings) -> Rows:
    try:
        import datasets
    except ImportError:
        raise Error(
            f"{name} is no file, and reading a dataset needs a package; check the path, or `pip install datasets`"
        ) from None
    try:
        files: list[str] = []
        if any(os.path.isfile(os.path.join(name, file)) for file in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(name)
            dataset = dataset[settings.split] if isinstance(dataset, dict) else dataset
        elif os.path.isdir(name) and (
            files := _files_of(datasets.load_dataset_builder(name, settings.subset), settings)
        ):
            dataset = ()
        else:
            dataset = datasets.load_dataset(name, settings.subset, split=settings.split)
        for number, row in enumerate(dataset, 1):
            yield f"{name}, row {number}", _without_nulls(row)
    except Exception as error:
        raise Error(
            f"{name} is no file, and cannot be read as a dataset ({describe(error)}); "
            "check the name, the subset, the split and the network"
        ) from error
    for file in files:
        yield from _rows(file, settings)


def _files_of(builder: Any, settings: Settings) -> list[str]:
    """The files of a folder's split, if we read their format. They then give what they would give one by one."""
    files = (builder.config.data_files or {}).get(settings.split, ())
    return list(files) if builder.name in ("json", "csv", "text") else []


def _without_nulls(item: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, with nulls."""
    if isinstance(item, dict):
        return {key: _without_nulls(value) for key, value in item.items() if value is not None}
    return list(map(_without_nulls, item)) if isinstance(item, list) else item


_READERS: dict[str, Callable[[TextIO, str, Settings], Rows]] = {
    "json": _json,
    "csv": lambda file, path, settings: _table(file, path, settings, ",;\t|"),
    "tsv": lambda file, path, settings: _table(file, path, settings, "\t,;|"),
    "text": _text,
    "lines": _text_lines,
}


def check_room(size: int, what: str, remedy: str) -> None:
    """Refuse work that the host's memory cannot hold, before any of it is allocated."""
    rooms = [free_bytes(torch.device("cpu"))]
    used = psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_DATA, getattr(used, "data", 0)), (resource.RLIMIT_AS, used.vms)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(max(1, limit - taken))
    room = min(filter(None, rooms), default=size)
    if size > room:
        raise Error(
            f"{what} needs at least {size / 2**30:,.1f} GiB of the host's memory, "
            f"and {room / 2**30:,.1f} GiB are free; {remedy}"
        )
