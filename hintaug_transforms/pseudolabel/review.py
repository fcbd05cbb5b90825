"""The CSV file in which a user reviews the labels."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import takewhile
from pathlib import Path

from hintaug_transforms.pseudolabel.images import DataError, normalize_name
from hintaug_transforms.validation import IGNORE_INDEX

# `original` repeats the status and the class, so that edits can be told from predictions in any later process.
COLUMNS = ("path", "class", "confidence", "status", "original")
_DELIMITERS = ",;\t|"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
# What a spreadsheet reads as a formula, a number, a date or a boolean. A short plain integer survives that.
_NOT_TEXT = re.compile(
    rf"[=+\-@'#\s].*|true|false|(?!(0|[1-9]\d{{0,9}})$)(?=.*\d)([\W\d]|{_MONTH}|(?<=\d)[et](?=[\d+-])|[ap]m$)+",
    re.IGNORECASE | re.DOTALL,
)


class Status(StrEnum):
    ADDED = "added"
    LEFT_OUT = "left out"
    CORRECTED = "corrected"
    EXCLUDED = "excluded"
    UNREADABLE = "unreadable"


class ReviewFormat:
    """Writes and reads the rows of one pool. `class_names` maps each valid class index to its name."""

    def __init__(self, paths: Sequence[Path | None], class_names: Mapping[int, str]) -> None:
        self._paths = paths
        self._image_names = [
            f"image {index}" if path is None else str(path).encode(errors="backslashreplace").decode()
            for index, path in enumerate(paths)
        ]
        # The index keeps classes of one name apart, such as the two cranes of ImageNet.
        namesakes = _group_values((normalize_name(name), label) for label, name in class_names.items())
        self._class_names = {
            label: name if name.strip() and len(namesakes[normalize_name(name)]) == 1 else f"{name} [{label}]"
            for label, name in class_names.items()
        }

    def write_rows(self, path: Path, rows: Iterable[tuple[int, float, Status]]) -> None:
        """Write each image's (class index, confidence, status). The file is replaced atomically."""
        writer = csv.writer(buffer := io.StringIO())
        writer.writerow(COLUMNS)
        for image_name, (label, confidence, status) in zip(self._image_names, rows, strict=True):
            name = self._class_names.get(label, "")
            cell = f"'{name}" if _NOT_TEXT.fullmatch(name) else name
            writer.writerow((image_name, cell, f"{confidence:.4f}", status, f"{status}: {name}"))
        text, temporary_path = buffer.getvalue(), path.with_name(f".{path.name}.{os.getpid()}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # Excel reads UTF-8 only after a byte-order mark.
            temporary_path.write_text(text, "ascii" if text.isascii() else "utf-8-sig", newline="")
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def read_corrections(self, path: Path, predictions: Sequence[int]) -> dict[int, int]:
        """The corrections in the file: a class index, or -100 for an exclusion, by pool index."""
        rows, classes = list(_read_rows(path)), _ClassLookup(self._class_names)
        if self._paths and not rows:
            raise DataError(f"{path} has no rows below its header.")
        images = _ImageLookup(self._image_names, self._paths, (row["path"] for _, row in rows))
        corrections: dict[int, tuple[int, int]] = {}
        for row_number, row in rows:
            try:
                for index in images.find_indices(row["path"]):
                    label = _parse_correction(row, classes, predictions[index])
                    if label is None:
                        continue
                    if predictions[index] == IGNORE_INDEX != label:
                        raise DataError(f"the image {row['path']} is unreadable, so it cannot have a class.")
                    other_label, other_row_number = corrections.setdefault(index, (label, row_number))
                    if other_label != label:
                        raise DataError(f"row {other_row_number} has another correction for {row['path']}.")
            except DataError as error:
                raise DataError(f"{path}, row {row_number}: {error}") from None
        return {index: label for index, (label, _) in corrections.items()}


class _ClassLookup:
    def __init__(self, class_names: Mapping[int, str]) -> None:
        self._labels = {normalize_name(name): label for label, name in class_names.items()}
        self._folded_labels = _group_values((name.casefold(), label) for name, label in self._labels.items())

    def find_label(self, cell: str) -> int:
        """The class of a cell, which may have a text prefix, another case, or the `.0` of a float column."""
        if not cell:
            return IGNORE_INDEX
        for name in (cell.removeprefix("'").strip(), cell, re.sub(r"^(\d+)[.,]0+$", r"\1", cell)):
            if name in self._labels:
                return self._labels[name]
            if len(labels := self._folded_labels.get(name.casefold(), [])) == 1:
                return labels[0]
        names = ", ".join(map(repr, list(self._labels)[:20])) + ", ..." * (len(self._labels) > 20)
        raise DataError(f"unknown class {cell!r}. The classes with labelled images are {names}.")


class _ImageLookup:
    """Finds the images that the path `cells` of one file name."""

    def __init__(self, names: Sequence[str], paths: Sequence[Path | None], cells: Iterable[str]) -> None:
        self._paths, parts = paths, [_split_path(name) for name in names]
        self._indices = _group_values((key, index) for index, key in enumerate(parts))
        files = {index: key for index, key in enumerate(parts) if paths[index] is not None}
        levels = zip(*(key[:-1] for key in files.values()), strict=False)
        root_length = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        self._relative_indices = _group_values((key[root_length:], index) for index, key in files.items())
        self._has_pool_moved = not any(_split_path(cell) in self._indices for cell in cells)

    def find_indices(self, cell: str) -> list[int]:
        """If the pool has moved since the file was written, the path below the pool's directory decides."""
        parts = _split_path(cell)
        if indices := self._indices.get(parts) or self._relative_indices.get(parts):
            return indices
        suffixes = (parts[start:] for start in range(len(parts)))
        if indices := next(filter(None, map(self._relative_indices.get, suffixes)), None):
            path = str(self._paths[indices[0]])
            if os.path.realpath(cell) == os.path.realpath(path) or (self._has_pool_moved and not os.path.exists(cell)):
                return indices
        raise DataError(f"the path {cell!r} is not in the pool.")


def _parse_correction(row: Mapping[str, str], classes: _ClassLookup, prediction: int) -> int | None:
    """The row's class index, -100 for an exclusion, or None if the row holds an unedited prediction."""
    label = classes.find_label(row["class"])
    original_status, _, original_class = row.get("original", "").partition(":")
    status = _parse_status(row.get("status") or original_status or Status.CORRECTED)
    if original_status:
        if status != _parse_status(original_status):
            return label if status in (Status.ADDED, Status.CORRECTED) else IGNORE_INDEX
        if label != classes.find_label(f"'{original_class.strip()}" if original_class.strip() else ""):
            return label
    elif label != prediction and status in (Status.ADDED, Status.LEFT_OUT):
        return label
    return {Status.CORRECTED: label, Status.EXCLUDED: IGNORE_INDEX}.get(status)


def _parse_status(cell: str) -> Status:
    try:
        return Status(" ".join(cell.casefold().split()))
    except ValueError:
        raise DataError(f"unknown status {cell!r}. It must be one of: {', '.join(Status)}.") from None


def _read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The non-empty rows below the header, each with its row number in a spreadsheet."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f'{path} is not UTF-8 text ({error}). Save it as "CSV UTF-8".') from None
    for delimiter in _DELIMITERS:
        header: list[str] = []
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for row_number, raw_cells in enumerate(reader, start=1):
                cells = [normalize_name(cell) for cell in raw_cells]
                names = [cell.casefold() for cell in cells]
                if {"path", "class"} <= set(names):
                    header = names
                elif header and any(cells):
                    if len(cells) <= max(header.index("path"), header.index("class")):
                        raise DataError(f"{path}, row {row_number}: expected a path and a class, got {raw_cells}.")
                    yield row_number, dict(zip(header, cells, strict=False))
        except csv.Error as error:
            raise DataError(f"{path}, line {reader.line_num}: {error}") from None
        if header:
            return
    raise DataError(f'{path} has no header row with the columns "path" and "class". Save it as "CSV UTF-8".')


def _split_path(path: str) -> tuple[str, ...]:
    return tuple(re.split(r"[/\\]", normalize_name(path)))


def _group_values(pairs: Iterable[tuple[object, int]]) -> dict[object, list[int]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
