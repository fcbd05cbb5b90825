"""The few-shot study, on a tiny model."""

import math
import re
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
import transformers

from benchmarks.fewshot import __main__ as study
from benchmarks.fewshot import backbones, batches, runner, tasks
from benchmarks.fewshot.arms import ARMS
from benchmarks.fewshot.cache import BatchCache
from benchmarks.fewshot.cli import parse_arguments
from benchmarks.fewshot.plan import plan_runs
from benchmarks.fewshot.presets import PRESETS
from benchmarks.fewshot.results import read_results
from benchmarks.folders import DataError, list_images, read_folder
from benchmarks.tuning import TUNINGS
from hintaug_transforms.pseudolabel.labelling import label_pool
from tests.helpers import make_random_batch, make_vit, perturb_parameters
from tests.test_folders import write_classes

CLASSES = ("ant", "bee", "cat")


@pytest.fixture
def data(tmp_path):
    write_classes(tmp_path / "2024/train", CLASSES, count=12)
    write_classes(tmp_path / "2024/val", CLASSES, count=2)
    return tmp_path / "2024"


@pytest.fixture
def run_study(data, tmp_path, monkeypatch):
    network = make_vit(num_classes=0, depth=2), 32, {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    monkeypatch.setattr(backbones, "load_network", Mock(return_value=network))

    def run_command(options, out="out.csv"):
        defaults = "--size 32 --epochs 3 --shots 2 --seeds 0 --classes 2 --precision fp32"
        study.main(["--data", str(data), "--out", str(tmp_path / out), *f"{defaults} {options}".split()])
        return read_results(tmp_path / out)

    return run_command


@pytest.fixture
def training_inputs(monkeypatch):
    """Maps each run to the batches of its last call of train_model, which is the one after any warm-up."""
    inputs, train_model = {}, runner.train_model

    def record_batches(run, backbone, num_classes, run_batches, step_count):
        inputs[run] = list(run_batches)
        return train_model(run, backbone, num_classes, inputs[run], step_count)

    monkeypatch.setattr(runner, "train_model", record_batches)
    return inputs


def test_every_arm_runs_and_differs(run_study, monkeypatch):
    # The random backbone's features would fail the labeller's class tests, and the pool arm would add nothing.
    monkeypatch.setattr(
        "hintaug_transforms.pseudolabel.dataset.label_pool",
        lambda *tensors, check_pool: label_pool(*tensors, check_pool=False),
    )
    table = run_study(f"--arms {' '.join(ARMS)} --recipe trivial --epochs 4 --batch-size 6").set_index("arm")
    assert set(table.index) == set(ARMS)
    assert set(table.index[table["steps"] != 4]) <= {"longer", "nearest-mean", "linear-probe"}
    time_ratio = table.loc["default", "seconds"] / table.loc["trivial", "seconds"]
    assert table.loc["longer", "steps"] == max(1, round(4 * time_ratio))
    distinct_arms = [*batches.RECIPES, "default", "default-noise", "repeated", "pool", "nearest-mean", "linear-probe"]
    assert table.loc[distinct_arms, "loss"].is_unique


@pytest.mark.parametrize(("precision", "tunings"), [("fp32", list(TUNINGS)), ("bf16", ["lora", "full"])])
def test_every_tuning_learns(run_study, precision, tunings):
    table = run_study(f"--tuning {' '.join(tunings)} --arms none paper --epochs 15 --lr 0.01 --precision {precision}")
    assert len(table) == 2 * len(tunings)
    assert (table["loss"] < 0.6).all()
    assert (table[table["arm"] == "none"]["accuracy"] >= 75).all()


def test_default_arms_have_a_verdict_per_learning_rate(run_study, capsys):
    table = run_study("--seeds 0 1 --lr 0.001 0.01")
    assert set(table["arm"]) == {"randaugment", "default", "nearest-mean", "linear-probe"}
    verdict = r"default .*: [+-][\d.]+ ± [\d.]+ points over randaugment.* lr (\S+), in [\d.]+x the time \(pairs: 2\)"
    assert re.findall(verdict, capsys.readouterr().out) == ["0.001", "0.01"]
    assert table[table["arm"] == "default"]["loss"].is_unique


def test_options_and_variants_reach_the_augmenter(run_study):
    table = run_study("--arms default --set p=1 selection=random --variants p=0 eps=0 patch_transform=randaugment")
    losses = table.set_index(["arm", "options"])["loss"]
    # With eps=0 the augmenter draws random numbers, so this equality also shows that the arms are paired.
    assert losses["default", "eps=0; p=1; selection=random"] == losses["randaugment", ""]
    assert losses["default", "p=0; selection=random"] == losses["randaugment", ""]
    assert losses.nunique() == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set p=2", "invalid options 'p=2'"),
        ("--variants epsilon=1", "invalid options 'epsilon=1'"),
        ("--arms none --set p=1", "require an arm that uses the augmenter"),
        ("--arms default --unlabelled pool", "requires a pool arm"),
        ("--time-ratio 2", "requires longer"),
        ("--lr 0", "positive finite number"),
        ("--steps 0", "positive integer"),
    ],
)
def test_invalid_options_are_rejected(options, message, capsys):
    with pytest.raises(SystemExit):
        parse_arguments(f"--data x --out x.csv {options}".split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arms pool --shots 12", "pool is empty"),
        ("--arms pool-foreign --classes 3", "--classes below"),
        ("--unlabelled missing", "missing must be a directory"),
        ("--shots 2 13", "has 12 images"),
    ],
)
def test_unusable_data_fails_before_the_first_run(run_study, tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        run_study(options)
    assert not (tmp_path / "out.csv").exists()


def test_steps_fixes_the_step_count_and_the_batch_size(run_study, training_inputs):
    table = run_study("--steps 4 --batch-size 6 --shots 1 5 --arms none pool longer --time-ratio 1.5")
    assert len(training_inputs) == len(table) == 6
    for run, run_batches in training_inputs.items():
        assert [len(images) for images, _ in run_batches] == [6] * (6 if run.arm == "longer" else 4)


def test_unlabelled_directory_is_the_pool(run_study, tmp_path, monkeypatch, capsys):
    pool = write_classes(tmp_path / "extra", CLASSES, count=11)
    monkeypatch.setattr(runner, "HintedDataset", constructor := Mock(wraps=runner.HintedDataset))
    table = run_study(f"--unlabelled {pool} --classes 3 --steps 3 --lr 0.001 0.01")
    assert [len(call.args[2]) for call in constructor.call_args_list] == [33]
    assert set(table[table["unlabelled"] == "extra"]["arm"]) == {"pool", "pool-default"}
    assert "pool-default extra" in capsys.readouterr().out


def test_pool_excludes_shots_and_held_out_files(data):
    task = tasks.sample_task(read_folder(data), 0, 2, seed=0, unlabelled=list_images(data / "val/.."))
    assert {path.resolve() for path in tasks.build_pool(task)} == {path for path, _ in task.unused}
    with pytest.raises(DataError, match="true labels"):
        tasks.build_unbalanced_pool(task)


def test_a_task_computes_each_batch_once(run_study, monkeypatch):
    calls = []
    for dataset in (batches.TrainingBatches, batches.EvaluationBatches):

        def record_call(self, index, get_item=dataset.__getitem__):
            calls.append((type(self).__name__, index))
            return get_item(self, index)

        monkeypatch.setattr(dataset, "__getitem__", record_call)
    assert len(run_study("--steps 3 --lr 0.001 0.01 --arms default longer --time-ratio 2")) == 6
    assert sorted(calls) == [("EvaluationBatches", 0), *(("TrainingBatches", index) for index in range(6))]
    assert backbones.load_network.call_count == 1


def test_cache_is_bounded_and_keyed():
    source, cache = (
        [(torch.full((10,), index, dtype=torch.uint8), torch.zeros(1)) for index in range(5)],
        BatchCache(20, 0),
    )
    for key, sequence in [("a", source[:1]), ("a", source), ("a", source[:1]), ("b", source[::-1])]:
        assert [int(images[0]) for images, _ in cache.load_batches(sequence, key)] == [int(x[0]) for x, _ in sequence]
    assert len(cache.batches) == 2


def test_results_do_not_depend_on_caching_or_workers(run_study):
    options = ["", "--cache-gib 1e-9", "--workers 1"]
    losses = [
        run_study(f"--arms standard default {x}", f"{index}.csv")["loss"].tolist() for index, x in enumerate(options)
    ]
    assert losses[0] == losses[1] == losses[2]


def test_resuming_neither_loses_nor_repeats_a_run(run_study, monkeypatch):
    options, execute_run, executed = "--arms standard paper --seeds 0 1", runner.TaskRunner.execute_run, []

    def interrupt_fourth_run(self, run, step_multiplier):
        executed.append(run)
        if len(executed) == 4:
            raise KeyboardInterrupt
        return execute_run(self, run, step_multiplier)

    expected = run_study(options, "expected.csv")
    monkeypatch.setattr(runner.TaskRunner, "execute_run", interrupt_fourth_run)
    with pytest.raises(KeyboardInterrupt):
        run_study(options)
    pd.testing.assert_frame_equal(run_study(options).drop(columns="seconds"), expected.drop(columns="seconds"))
    assert len(executed) == 5
    assert len(run_study(f"{options} --steps 3")) == 8


@pytest.mark.parametrize("family", ["ViT", "Dinov2"])
def test_transformers_checkpoint_with_every_tuning(family, tmp_path):
    config = getattr(transformers, f"{family}Config")(
        image_size=32, patch_size=8, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    perturb_parameters(getattr(transformers, f"{family}Model")(config), 0.15).save_pretrained(tmp_path / "model")
    transformers.ViTImageProcessor().save_pretrained(tmp_path / "model")
    paths = ["--data", write_classes(tmp_path / "data"), "--model", tmp_path / "model", "--out", tmp_path / "out.csv"]
    options = f"--size 48 --epochs 4 --shots 2 --seeds 0 --precision fp32 --tuning {' '.join(TUNINGS)} --set p=1"
    study.main([*map(str, paths), *options.split(), "--arms", "default"])
    losses = read_results(tmp_path / "out.csv")["loss"]
    assert losses[:4].is_unique
    assert losses[0] != losses[4]  # LoRA without and with the augmenter
    assert (losses < math.log(2)).all()


@pytest.mark.parametrize("tuning", ["lora", "adapter", "vpt"])
def test_tuning_trains_few_parameters_and_all_receive_gradients(tuning):
    model = TUNINGS[tuning](make_vit(embed_dim=96))
    model(make_random_batch()[0]).square().sum().backward()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert all(parameter.grad is not None for parameter in trainable)
    assert 1000 < sum(map(torch.numel, trainable)) < 0.05 * sum(map(torch.numel, model.parameters()))


@pytest.mark.parametrize(("preset", "variant_count"), list(zip(PRESETS, (0, 2, 3, 4, 5), strict=True)))
def test_presets_plan_the_papers_runs_and_can_be_overridden(preset, variant_count):
    runs = plan_runs(parse_arguments(["--preset", preset, "--out", "x.csv", "--size", "96"]), ["food"])
    assert {(run.epochs, run.optimizer, run.lr, run.size, run.recipe) for run in runs} == {
        (100, "sgd", 0.01, 96, "standard")
    }
    assert len({run.options for run in runs if run.arm == "paper"}) == 1 + variant_count
