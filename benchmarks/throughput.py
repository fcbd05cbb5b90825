"""Time the augmenter beside the plain implementation and a training step, in one setting."""

import argparse
import dataclasses
from dataclasses import dataclass
from statistics import fmean

import torch
from tabulate import tabulate

from benchmarks.arguments import parse_positive_int
from benchmarks.measure import DEVICE, Ratio, describe_machine, measure_peak_bytes, time_interleaved, time_job
from benchmarks.workload import CHOICES, Setting, Workload, select_kernels


@dataclass(frozen=True)
class Timing:
    seconds: dict[str, list[float]]  # of one call, in each round
    setup_seconds: tuple[float, float]  # of the defaults' first call, which traces, and second, which captures
    graph_bytes: int  # reserved by the second call
    graph_status: str
    peak_bytes: dict[str, int]

    def compute_ratio(self, numerator: str, denominator: str) -> Ratio:
        return Ratio.from_samples(self.seconds[numerator], self.seconds[denominator])


def _read_reserved_bytes() -> int:
    if DEVICE.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def time_setting(setting: Setting, rounds: int) -> Timing:
    workload = Workload(setting, DEVICE)
    jobs = workload.get_jobs()
    with select_kernels(setting):
        trace_seconds, reserved_bytes = time_job(jobs["default"], DEVICE), _read_reserved_bytes()
        capture_seconds, graph_bytes = time_job(jobs["default"], DEVICE), _read_reserved_bytes() - reserved_bytes
        for job in jobs.values():
            time_job(job, DEVICE, repeats=2 if DEVICE.type == "cuda" else 1)
        seconds = time_interleaved(jobs, DEVICE, rounds)
        graph_status = workload.default.graph_status
        measured = {"eager call": workload.bind_job(workload.eager), "training step": jobs["training step"]}
        peak_bytes = {name: measure_peak_bytes(job, DEVICE) for name, job in measured.items()}
    return Timing(seconds, (trace_seconds, capture_seconds), graph_bytes, graph_status, peak_bytes)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.throughput", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    for name, value in dataclasses.asdict(Setting.get_default(DEVICE)).items():
        value_type = str if name in CHOICES else parse_positive_int
        parser.add_argument(f"--{name}", default=value, type=value_type, choices=CHOICES.get(name), help=" ")
    parser.add_argument("--rounds", type=parse_positive_int, default=5, help="timing rounds for each job")
    options = vars(parser.parse_args(argv))
    rounds, setting = options.pop("rounds"), Setting(**options)

    timing = time_setting(setting, rounds)
    rows = [
        {
            "job": name,
            "images/s": "{:.1f} ({:.1f} to {:.1f})".format(*(setting.batch / f(seconds) for f in (fmean, max, min))),
            "speed against plain": "" if name.startswith("training") else timing.compute_ratio("plain", name),
        }
        for name, seconds in timing.seconds.items()
    ]
    print(f"{describe_machine(DEVICE)}\n{setting}\nMeans of {rounds} interleaved rounds, with their range.\n")
    print(tabulate(rows, headers="keys", tablefmt="pipe"))
    step_ratio = timing.compute_ratio("training step with default", "training step")
    print(f"\nThe defaults make a training step take {step_ratio}.")


if __name__ == "__main__":
    main()
