"""The benchmarks compare like with like, and their commands run. No time is asserted."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import throughput
from benchmarks.measure import DEVICE, count_operators, peak_bytes
from benchmarks.speed import __main__ as speed
from benchmarks.workload import CHOICES, HOST_BOUND, Setting, Workload, kernels_of
from hintaug_transforms.models import cpu
from tests.helpers import assert_perturbations_match, perturb_parameters
from tests.test_folders import fill

SMALL = Setting(model="tiny", batch=4, size=48, classes=7)


CHANGES = [{"library": name} for name in CHOICES["library"]] + [{"tuning": "vpt"}, {"kernels": "unfused"}]
CHANGES += [{"interface": name, "model": "narrow"} for name in ("forward", "inputs", "as_transform")]


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_plain_gives_the_same_result(change, device):
    workload = Workload(replace(SMALL, **change), device)
    perturb_parameters(workload.model, 0.03)
    jobs = workload.jobs()
    assert_perturbations_match(jobs["paper"](), jobs["plain"](), workload.batch)


@pytest.mark.usefixtures("fast_cpu_kernels")
@pytest.mark.parametrize("precision", CHOICES["precision"])
def test_like_for_like_uses_none_of_the_augmenters_own_kernels(precision, monkeypatch):
    for name in ("has_slow_mkl", "has_fast_bf16"):
        monkeypatch.setattr(cpu, name, lambda: True)
    setting = replace(HOST_BOUND, size=64, batch=32, precision=precision)

    def operators(kernels):
        workload = Workload(replace(setting, kernels=kernels), torch.device("cpu"))
        with kernels_of(workload.setting), torch.profiler.profile() as profile:
            workload.jobs()["default"]()
        return {event.key for event in profile.key_averages()}

    assert "_ProductAttention" in operators("shipped")
    assert not {"_ProductAttention", "_OneDnnLinear"} & operators("same")


def test_the_defaults_add_few_operators_to_a_step():
    jobs = Workload(HOST_BOUND, torch.device("cpu")).jobs()
    jobs["training step with default"]()
    assert count_operators(lambda: torch.ones(3).add(1).sum()) == 3
    assert count_operators(jobs["default"]) < 1.1 * count_operators(jobs["training step"])


def test_peak_bytes_counts_what_is_alive_at_once():
    def job():
        kept = torch.ones(1000)
        for _ in range(5):
            (kept + 1).view(10, 100).add_(1)

    assert peak_bytes(job, torch.device("cpu")) == 8000


def test_the_commands_write_their_tables(tmp_path, capsys, monkeypatch):
    for module in (throughput, speed.profile):
        monkeypatch.setattr(module, "SHORTEST_ROUND_SECONDS", 1e-6)
    throughput.main(["--model", "tiny", "--batch", "4", "--size", "32", "--rounds", "1"])
    assert "| plain" in capsys.readouterr().out
    settings = {
        name: s for name, s in speed.settings_around(SMALL, DEVICE).items() if "inspect" in name or "bf16" in name
    }
    speed.run(SMALL, settings, rounds=1, out=tmp_path, step_batch=4, pool_size=70)
    assert all(
        row in (tmp_path / "speed.md").read_text()
        for row in ("inspect", "| backward", "| a copy", "| `p=0.3`", "| guessing")
    )
    assert (tmp_path / "speed.png").stat().st_size > 5000


@pytest.mark.parametrize("own_data", [False, True])
def test_the_example(own_data, tmp_path):
    data = ["--data", fill(tmp_path, count=6), "--unlabelled", tmp_path] if own_data else []
    command = [sys.executable, "-m", "examples.tune_lora", "--size", "32", "--epochs", "2", *data]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert f"of {4 if own_data else 500} images" in output
    assert "of the margin" in output
    assert ("of 12 unlabelled added" in output) == own_data
