"""Run all speed measurements, and write their tables. It needs no network."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from tabulate import tabulate
from tqdm import tqdm

from benchmarks.arguments import parse_positive_int
from benchmarks.measure import DEVICE, describe_machine
from benchmarks.speed import components
from benchmarks.throughput import Timing, time_setting
from benchmarks.workload import CHOICES, HOST_BOUND, Setting, Workload, select_kernels


def list_settings(default: Setting, device: torch.device) -> dict[str, Setting]:
    """The models and batch sizes, then one change at a time."""
    if device.type == "cuda":
        models = {"ViT-S": "small", "ViT-B": "base"}
        settings = {
            f"{name}, batch {batch}": replace(default, model=model, batch=batch)
            for name, model in models.items()
            for batch in (8, 16, 32, 128)
        }
        name, base = "ViT-S, batch 16", replace(default, batch=16)
        settings[f"{name}, fp32"] = replace(base, precision="fp32")
    else:
        name, base = "host-bound", HOST_BOUND
        settings = {
            "ViT-S": default,
            "ViT-S, fp32, as shipped": replace(default, precision="fp32", kernels="shipped"),
            "ViT-B, batch 4": replace(default, model="base", batch=4),
            name: base,
        }
    for field in ("library", "interface", "tuning"):
        settings |= {f"{name}, {value}": replace(base, **{field: value}) for value in CHOICES[field][1:]}  # type: ignore[arg-type]
    return settings


def format_row(name: str, timing: Timing) -> dict[str, object]:
    row: dict[str, object] = {
        "setting": name,
        "step, ms": f"{1e3 * fmean(timing.seconds['training step']):.1f}",
        "step with the defaults": timing.compute_ratio("training step with default", "training step"),
        "`paper` against plain": timing.compute_ratio("plain", "paper"),
        "peak MB: eager call, step": ", ".join(f"{peak / 1e6:.0f}" for peak in timing.peak_bytes.values()),
        "first call, s": f"{timing.setup_seconds[0]:.1f}",
    }
    if DEVICE.type == "cuda":
        row["capture, s"], row["graph MB"] = f"{timing.setup_seconds[1]:.2f}", f"{timing.graph_bytes / 1e6:.0f}"
        row["step without replay"] = timing.compute_ratio("training step with eager default", "training step")
        row["status"] = timing.graph_status
    return row


def run_benchmarks(default: Setting, settings: dict[str, Setting], rounds: int, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, setting in (progress := tqdm(settings.items(), unit="setting")):
        progress.set_description(name)
        rows.append(format_row(name, time_setting(setting, rounds)))
        progress.write(" | ".join(map(str, rows[-1].values())), file=sys.stderr)

    workload = Workload(default, DEVICE)
    with select_kernels(default):
        tables = [rows, components.time_perturbation(default, rounds), components.time_feature_pass(workload, rounds)]
    heading = f"{describe_machine(DEVICE)}. {default}. Means of {rounds} interleaved rounds, with their range."
    text = "\n\n".join([heading, *(tabulate(t, "keys", tablefmt="pipe", disable_numparse=True) for t in tables)])
    (output_directory / "speed.md").write_text(text + "\n", encoding="utf-8")
    print(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="the output directory for speed.md")
    parser.add_argument("--rounds", type=parse_positive_int, default=3, help="timing rounds for each job")
    arguments = parser.parse_args()
    default = Setting.get_default(DEVICE)
    run_benchmarks(default, list_settings(default, DEVICE), arguments.rounds, arguments.out)


if __name__ == "__main__":
    main()
