"""The study's CSV file, with a row for each finished run."""

import csv
import os
from dataclasses import MISSING, asdict, fields
from pathlib import Path

import pandas as pd
from filelock import FileLock

from benchmarks.fewshot.runs import RESULT_COLUMNS, RUN_COLUMNS, Result, Run

_COLUMN_TYPES = {field.name: field.type for field in fields(Run) + fields(Result)}
_DEFAULTS = {field.name: str(field.default) for field in fields(Run) if field.default is not MISSING}
_FREE_TEXT_COLUMNS = ["data", "model", "options", "unlabelled"]


class ResultsError(ValueError):
    """The file does not contain valid study results."""


def read_results(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_csv(
            path, sep=None, engine="python", encoding="utf-8-sig", skipinitialspace=True, dtype=str, na_filter=False
        )
    except (OSError, ValueError, csv.Error) as error:
        raise ResultsError(f"Cannot read {path} as a UTF-8 CSV file: {error}") from error
    table = table.rename(columns=lambda name: name.strip().lower()).apply(lambda column: column.str.strip())
    table = table.where(table != "").dropna(how="all")
    table = table.assign(**{name: value for name, value in _DEFAULTS.items() if name not in table}).fillna(_DEFAULTS)
    if missing := [name for name in _COLUMN_TYPES if name not in table]:
        raise ResultsError(f"{path} lacks the columns {missing}. Its first line must be the study's header.")
    for name, column_type in _COLUMN_TYPES.items():
        if column_type is str:
            values = table[name].str.removeprefix("'") if name in _FREE_TEXT_COLUMNS else table[name].str.lower()
        else:
            # A spreadsheet may write a decimal comma. In an integer column, a comma could be a thousands separator.
            table[name] = table[name].str.replace(",", ".") if column_type is float else table[name]
            values = pd.to_numeric(table[name], errors="coerce")
        # The loss of a run that diverged is empty.
        if (is_invalid := values.isna() & (table[name].notna() | (name != "loss"))).any():
            value = table[name][is_invalid].iloc[0]
            raise ResultsError(f"{path}, row {_find_row_number(is_invalid)}: cannot parse {name} from {value!r}.")
        # Resuming compares lr exactly, and only Python's float parser round-trips.
        table[name] = table[name].astype(float) if name == "lr" else values
    if (is_duplicate := table.duplicated(RUN_COLUMNS)).any():
        raise ResultsError(f"{path}, row {_find_row_number(is_duplicate)}: duplicate of an earlier run.")
    return table


def _find_row_number(mask: pd.Series) -> int:
    """Return the number of the first row where `mask` is True. The header is row 1."""
    return int(mask[mask].index[0]) + 2


class ResultsFile:
    """Writes are atomic and locked, so concurrent processes can share the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)

    def read_finished(self) -> dict[Run, Result]:
        return {
            Run(*(row[name] for name in RUN_COLUMNS)): Result(*(row[name] for name in RESULT_COLUMNS))
            for row in self._read_table().to_dict("records")
        }

    def add_result(self, run: Run, result: Result) -> None:
        row = pd.DataFrame([asdict(run) | asdict(result)])
        with FileLock(f"{self.path}.lock"):
            table = self._read_table()
            table = pd.concat([table, row]).drop_duplicates(RUN_COLUMNS) if len(table) else row
            # A leading apostrophe prevents a spreadsheet from evaluating text as a formula.
            for name in _FREE_TEXT_COLUMNS:
                table[name] = table[name].str.replace(r"^(?=[=+\-@\t\r'])", "'", regex=True)
            temporary_path = self.path.with_name(f"{self.path.name}.tmp")
            table.to_csv(temporary_path, index=False)
            os.replace(temporary_path, self.path)

    def _read_table(self) -> pd.DataFrame:
        return read_results(self.path) if self.path.exists() and self.path.stat().st_size else pd.DataFrame()
