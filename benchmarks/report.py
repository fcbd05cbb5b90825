"""Print the paired differences in the few-shot study's CSV file, and plot accuracy against shots."""

import argparse
import math
import re
import sys
import textwrap
from pathlib import Path
from typing import cast

import pandas as pd
import scipy.stats
from matplotlib.figure import Figure

from benchmarks.fewshot.results import ResultsError, read_results
from benchmarks.fewshot.runs import ARM_COLUMNS, PAIR_COLUMNS

PROTOCOL_COLUMNS = [name for name in PAIR_COLUMNS if name not in ("data", "tuning", "shots", "seed")]
BREAKDOWN_COLUMNS = ["model", "data", "shots", "lr"]
_CONFIDENCE_LEVEL = 0.95


def qualify_arm_names(table: pd.DataFrame) -> pd.DataFrame:
    """Append the options and the pool's name to `arm`, so that each combination is reported separately."""
    return table.assign(arm=[" ".join(filter(None, values)) for values in table[ARM_COLUMNS].itertuples(index=False)])


def pair_runs(table: pd.DataFrame, baseline: str | None = None) -> pd.DataFrame:
    """Join each run with the `baseline` run that has the same PAIR_COLUMNS. None selects each run's recipe."""
    baselines = table[table["arm"] == (baseline or table["recipe"])]
    if baselines.empty:
        expected = f"the arm '{baseline}'" if baseline else "its recipe as its arm"
        raise ResultsError(f"No run has {expected}. Pass one of {list(table['arm'].unique())} as --baseline.")
    pairs = table.merge(baselines, on=PAIR_COLUMNS, suffixes=("", "_baseline"))
    return pairs.assign(
        gain=pairs["accuracy"] - pairs["accuracy_baseline"], loss_change=pairs["loss"] - pairs["loss_baseline"]
    )


def format_verdicts(table: pd.DataFrame) -> str:
    """Return a sentence for each arm and learning rate, based on the confidence interval of its gain."""
    pairs, lines = pair_runs(qualify_arm_names(table)), []
    for (lr, arm, recipe), runs in pairs[pairs["arm"] != pairs["recipe"]].groupby(["lr", "arm", "recipe"]):
        gain, pair_count = runs["gain"], len(runs)
        quantile = scipy.stats.t.ppf((1 + _CONFIDENCE_LEVEL) / 2, pair_count - 1)
        radius = quantile * gain.sem() if pair_count > 1 else math.inf
        verdict = "helps" if gain.mean() > radius else "hurts" if gain.mean() < -radius else "makes no clear difference"
        lines.append(
            f"{arm} {verdict}: {_format_mean(gain, digits=1)} points over {recipe}, which scores "
            f"{runs['accuracy_baseline'].mean():.1f}% at lr {lr:g}, in {_format_time_ratio(runs)} the time "
            f"(pairs: {pair_count})."
        )
    return "\n".join(lines)


def format_summary(pairs: pd.DataFrame, by: list[str], over: list[str]) -> str:
    """Return a Markdown table with a row per arm, value of `by`, and protocol. The columns in `over` are pooled."""
    protocol = [name for name in _find_varying_columns(pairs, PROTOCOL_COLUMNS) if name not in over]
    keys = list(dict.fromkeys([*protocol, *by, "arm"]))
    return pd.DataFrame(
        dict(zip(keys, map(_escape_markdown, values), strict=True))
        | {
            "pairs": len(runs),
            "accuracy": f"{runs['accuracy'].mean():.1f}",
            "gain, points": _format_mean(runs["gain"], digits=2),
            "change in loss": _format_mean(runs["loss_change"], digits=3),
            "time": _format_time_ratio(runs),
        }
        for values, runs in pairs.sort_values(keys[:-1], kind="stable").groupby(keys, sort=False)
    ).to_markdown(index=False, disable_numparse=True)


def plot_accuracy(table: pd.DataFrame) -> Figure:
    """Plot the mean over seeds and its standard error, with a panel per data set, tuning method and protocol."""
    data_names, arms = list(table["data"].unique()), list(table["arm"].unique())
    rows = table.groupby(["tuning", *_find_varying_columns(table, PROTOCOL_COLUMNS)], sort=False)
    figure = Figure(figsize=(max(3 * len(data_names), 5), 2.4 * len(rows) + 0.6), layout="constrained")
    panels, lines = figure.subplots(len(rows), len(data_names), squeeze=False), {}
    for axes_row, (values, row) in zip(panels, rows, strict=True):
        for axes, data in zip(axes_row, data_names, strict=True):
            for arm, runs in row[row["data"] == data].groupby("arm"):
                accuracy, index = runs.groupby("shots")["accuracy"], arms.index(arm)
                style = {"color": f"C{index}", "marker": "os^"[index // 10 % 3], "markersize": 4, "capsize": 3}
                lines[str(arm)] = axes.errorbar(accuracy.mean().index, accuracy.mean(), accuracy.sem(), **style)
            title = textwrap.fill(", ".join(map(str, (data, *values))), width=40)
            axes.set_title(title, parse_math=False, fontsize="small")
            axes.set(xlabel="shots", ylabel="accuracy, %", xticks=table["shots"].unique())
    legend = figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=min(len(lines), 4))
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _find_varying_columns(table: pd.DataFrame, columns: list[str]) -> list[str]:
    return [name for name in columns if len(table[name].unique()) > 1]


def _format_time_ratio(runs: pd.DataFrame) -> str:
    return f"{runs['seconds'].sum() / runs['seconds_baseline'].sum():.2f}x"


def _format_mean(values: pd.Series, digits: int) -> str:
    """Format the mean, with its standard error if there are several values."""
    mean = f"{float(values.mean(skipna=False)):+.{digits}f}"
    return f"{mean} ± {cast(float, values.sem()):.{digits}f}" if len(values) > 1 else mean


def _escape_markdown(value: object) -> str:
    return re.sub(r"[\\|<>*`\[\]&$~]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    add = parser.add_argument
    add("results", type=Path, help="the study's CSV file")
    add("--baseline", help="the arm that the others are paired with (default: their recipe)")
    add("--arms", nargs="+", help="report only these arms and the baseline")
    add("--by", nargs="+", choices=PAIR_COLUMNS, default=[], help="a row for each value of these columns")
    add("--over", nargs="+", choices=PROTOCOL_COLUMNS, default=[], help="pool runs that differ in these columns")
    add("--breakdown", action="store_true", help=f"a table for each of {BREAKDOWN_COLUMNS}, pooled over the others")
    add("--plot", type=Path, help="the plot's path (default: the CSV file's path with the suffix .png)")
    arguments = parser.parse_args(argv)

    table = read_results(arguments.results)
    if arguments.arms:
        table = table[table["arm"].isin(arguments.arms) | (table["arm"] == (arguments.baseline or table["recipe"]))]
    table = qualify_arm_names(table)
    pairs = pair_runs(table, arguments.baseline)
    print(format_summary(pairs, arguments.by, arguments.over))
    for column in _find_varying_columns(pairs, BREAKDOWN_COLUMNS) if arguments.breakdown else ():
        print(f"\nBy {column}:\n\n{format_summary(pairs, [*arguments.by, column], arguments.over + BREAKDOWN_COLUMNS)}")
    if unpaired_count := len(table) - len(pairs):
        print(f"\nOmitted: {unpaired_count} runs without a baseline run.")
    plot_accuracy(table).savefig(arguments.plot or arguments.results.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    try:
        main()
    except ResultsError as error:
        sys.exit(f"error: {error}")
