"""The study's results file and its report."""

import re
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.fewshot.results import ResultsError, ResultsFile, read_results
from benchmarks.fewshot.runs import Result, Run

RUN = Run("pets", "lora", "standard", 1, 0, "vit", 112, 25, 16, "adamw", 0.003, "fp32")
RESULT = Result(50, 1, 1, 1)


@pytest.fixture
def results_path(tmp_path):
    file = ResultsFile(tmp_path / "results.csv")
    for arm, seed, accuracy in [
        ("standard", 0, 50),
        ("standard", 1, 70),
        ("paper", 1, 73),
        ("paper", 0, 51),
        ("paper", 2, 0),
    ]:
        run = replace(RUN, data="a|<b>$\\x$", arm=arm, seed=seed)
        file.add_result(run, Result(accuracy, 1.0, 2.0 if arm == "paper" else 1.0, 10))
    return file.path


@pytest.fixture
def run_report(capsys):
    def run_command(path, *options):
        report.main([str(path), *options])
        return " ".join(capsys.readouterr().out.split())

    return run_command


def test_report_prints_paired_differences(results_path, run_report):
    text = run_report(results_path, "--by", "data")
    assert r"| a\|\<b\>\$\\x\$ | paper | 2 | 62.0 | +2.00 ± 1.00 | +0.000 ± 0.000 | 2.00x |" in text
    assert "Omitted: 1 runs" in text
    assert results_path.with_suffix(".png").exists()


def test_plot_shows_the_mean_accuracy_of_each_arm(results_path):
    lines = [container.lines[0] for container in report.plot_accuracy(read_results(results_path)).axes[0].containers]
    assert sorted(line.get_ydata()[0] for line in lines) == pytest.approx([124 / 3, 60])


def test_breakdown_pools_over_the_other_columns(tmp_path, run_report):
    file = ResultsFile(tmp_path / "results.csv")
    for (model, model_gain), lr in product([("vit", 4), ("dino", 0)], [0.001, 0.003]):
        run = replace(RUN, model=model, lr=lr)
        file.add_result(run, RESULT)
        file.add_result(replace(run, arm="default"), replace(RESULT, accuracy=50 + model_gain + 1000 * lr))
        file.add_result(replace(run, arm="linear-probe"), replace(RESULT, accuracy=45))
    _, by_model, by_lr = re.split(r"By \w+:", run_report(file.path, "--breakdown"))
    assert "| vit | default | 2 | 56.0 | +6.00 ± 1.00 |" in by_model
    assert "| dino | linear-probe | 2 | 45.0 | -5.00 ± 0.00 |" in by_model
    assert "| 0.003 | default | 2 | 55.0 | +5.00 ± 2.00 |" in by_lr


@pytest.mark.parametrize(
    ("version", "expected_rows"),
    [
        ("0.1.0", ["| mix | 2 | 31.3 | -2.84 ± 1.79 |", "| eps-0.01 | 2 | 35.4 | +1.26 ± 0.63 |"]),
        ("0.2.0", ["| default threshold=0.1 | 1 | 79.9 | +0.84 |", "| self-training | 1 | 69.9 | -9.20 |"]),
    ],
)
def test_files_of_earlier_releases_are_reported_and_extended(version, expected_rows, tmp_path, run_report):
    path = Path(shutil.copy(Path(__file__).parent / f"stored/results_{version}.csv", tmp_path))
    file, text = ResultsFile(path), run_report(path)
    finished = file.read_finished()
    assert all(row in text for row in expected_rows)
    assert sum(map(int, re.findall(r"\| (\d+) \|", text))) == len(finished) == len(path.read_text().splitlines()) - 1
    run = replace(RUN, fixed_steps=150, unlabelled="Pool")
    file.add_result(run, RESULT)
    assert file.read_finished() == finished | {run: RESULT}


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text.replace("accuracy", "score"), "lacks the columns.*accuracy"),
        (lambda text: text.replace(",73", ",seventy"), "row 4.*accuracy"),
        (lambda text: text + text.splitlines()[1], "row 7.*duplicate"),
    ],
)
def test_corrupt_file_is_rejected_and_not_overwritten(results_path, corrupt_text, message):
    results_path.write_text(text := corrupt_text(results_path.read_text()))
    with pytest.raises(ResultsError, match=message):
        ResultsFile(results_path).add_result(RUN, RESULT)
    assert results_path.read_text() == text


@pytest.mark.parametrize(
    "convert_text",
    [
        lambda text: "\ufeff" + text + "," * 20 + "\n\n",
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: text.replace("data,tuning", "Data,Tuning").replace("lora", "LoRA", 1),
    ],
    ids=["blank rows", "semicolons", "tabs", "spaces", "capitals"],
)
def test_file_saved_by_a_spreadsheet_is_read(results_path, convert_text):
    expected = ResultsFile(results_path).read_finished()
    results_path.write_text(convert_text(results_path.read_text()), encoding="utf-8", newline="\r\n")
    assert ResultsFile(results_path).read_finished() == expected


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", "'x"])
def test_formula_prefixes_are_escaped(name, tmp_path):
    file, run = ResultsFile(tmp_path / "results.csv"), replace(RUN, data=name)
    file.add_result(run, RESULT)
    file.add_result(RUN, RESULT)
    assert file.path.read_text().splitlines()[1].startswith(f"'{name},")
    assert list(file.read_finished()) == [run, RUN]


@pytest.mark.parametrize(
    ("gains", "verdict"), [((2, 3, 2.5), "helps"), ((-2, -3, -2.5), "hurts"), ((0, 9, 3), "makes no clear difference")]
)
def test_verdict_follows_the_confidence_interval(gains, verdict, tmp_path):
    file = ResultsFile(tmp_path / "results.csv")
    for seed, gain in enumerate(gains):
        file.add_result(replace(RUN, seed=seed), Result(50, 1, 2, 1))
        file.add_result(replace(RUN, seed=seed, arm="default"), Result(50 + gain, 1, 3, 1))
    assert re.fullmatch(f"default {verdict}: .* 1.50x the time.*", report.format_verdicts(read_results(file.path)))
