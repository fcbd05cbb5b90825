"""The Triton kernels against `functional`: on the GPU, or else in Triton's interpreter."""

import math
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from hintaug_transforms import HintAugment, functional, kernels
from tests.helpers import assert_equal, assert_perturbations_close, make_correct_batch, make_model_pair

fused = pytest.importorskip("hintaug_transforms.kernels.fused")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_arguments(size, patch_size, patch_count, channels=3, dtype=torch.float32, channels_last=False, rows=(2, 0)):
    """The positional arguments of `perturb_patches`. An odd `patch_count` drops partial patches, and an even one pads."""
    images = (torch.randn(max(rows) + 1, channels, *size) * 0.8).to(dtype)
    images = images.contiguous(memory_format=torch.channels_last) if channels_last else images
    round_side = math.floor if patch_count % 2 else math.ceil
    grid = [max(1, round_side(side / patch)) for side, patch in zip(size, patch_size, strict=True)]
    patches = torch.rand(len(rows), grid[0] * grid[1]).argsort(dim=1)[:, :patch_count]
    gradient = torch.randn(len(rows), channels, *size).to(dtype)
    limits = torch.tensor([[0.05], [-1.0], [1.0]]) * (1 + torch.arange(channels) / 4)
    tensors = (images, gradient, 0.5 + torch.rand(len(rows)) / 2, torch.tensor(rows), patches, limits)
    return [*(tensor.to(DEVICE) for tensor in tensors), patch_size, grid[1]]


def assert_kernel_matches(arguments, cell_size, target_drop, direction=None):
    extra = (torch.tensor(cell_size, device=DEVICE), torch.tensor(target_drop, device=DEVICE), direction)
    result, *statistics = fused.perturb_patches(*arguments, *extra)
    expected, *expected_statistics = functional.perturb_patches(*arguments, *extra)
    assert_close(statistics, expected_statistics, rtol=1e-4, atol=1e-6)
    assert_perturbations_close(result, expected, arguments[0], tolerance=1e-3)


@settings(max_examples=12, phases=[Phase.generate])  # shrinking takes minutes in the interpreter
@given(
    size=st.tuples(st.integers(8, 40), st.integers(8, 40)),
    patch_size=st.sampled_from([(8, 8), (14, 14), (16, 16), (32, 32), (5, 7)]),
    patch_count=st.integers(1, 5),
    channels=st.sampled_from([1, 3, 4]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    channels_last=st.booleans(),
)
def test_constant_perturbation_is_bit_identical(size, patch_size, patch_count, channels, dtype, channels_last):
    torch.manual_seed(patch_count)
    arguments = make_arguments(size, patch_size, patch_count, channels, dtype, channels_last)
    images, gradient = arguments[:2]
    gradient[gradient.abs() < 0.1], gradient[gradient > 2], images[images > 2] = 0, math.nan, math.nan
    result, expected = fused.perturb_patches(*arguments), functional.perturb_patches(*arguments)
    assert_equal(result, expected)
    assert result[0].stride() == expected[0].stride()


@pytest.mark.parametrize(("patch_size", "patch_count", "cell_size"), [(16, 147, 4), (14, 192, 8)])
def test_margin_perturbation_at_the_default_sizes(patch_size, patch_count, cell_size):
    arguments = make_arguments((224, 224), (patch_size, patch_size), patch_count, rows=(0,))
    assert_kernel_matches(arguments, cell_size, [100.0])


@pytest.mark.parametrize("patch_size", [14, 16])
@pytest.mark.parametrize("cell_size", [1, 2, 3, 4, 8, 16, 20])
def test_every_cell_size(patch_size, cell_size):
    arguments = make_arguments((30, 20), (patch_size, patch_size), 2, channels_last=cell_size == 4)
    assert_kernel_matches(arguments, cell_size, [0.5, 1e6 if cell_size % 2 else -1.0])


def test_direction_replaces_the_signs_only():
    arguments = make_arguments((16, 16), (8, 8), 2)
    assert_kernel_matches(arguments, 2, [0.5, 1.0], direction=torch.randn_like(arguments[1]))


def test_more_rows_than_one_block():
    arguments = make_arguments((4, 4), (4, 4), 1, channels=1, rows=tuple(range(130, 0, -1)))
    assert_equal(fused.perturb_patches(*arguments), functional.perturb_patches(*arguments))


@pytest.mark.parametrize("levels", [4, 2**16])
@pytest.mark.parametrize(("score_count", "patch_count"), [(1, 1), (49, 49), (196, 1), (196, 147), (256, 192), (300, 7)])
def test_detect(score_count, patch_count, levels):
    # Few levels give ties, and exact sums keep rounding from deciding a flag.
    reference = torch.randint(1, levels, (5, score_count)) / levels
    tuned = reference + torch.randint(-1, 2, (5, score_count)) * torch.tensor([0, 2**-8, 0.5, 1, 1])[:, None]
    tuned[4] = math.nan
    arguments = (reference.to(DEVICE), tuned.to(DEVICE), torch.tensor(0.1, device=DEVICE), patch_count)
    assert_close(fused.detect(*arguments), functional.detect(*arguments), equal_nan=True)


@pytest.mark.parametrize("build", [HintAugment, HintAugment.paper], ids=["defaults", "paper"])
def test_whole_call_through_the_kernels(build, monkeypatch):
    models = make_model_pair()
    batch, labels = (tensor.to(DEVICE) for tensor in make_correct_batch(models[1], 4))
    results = []
    for backend in (fused, functional):
        monkeypatch.setattr(kernels, "select_backend", lambda _, backend=backend: backend)
        results.append(build(*(model.to(DEVICE) for model in models), p=0.5)(batch, labels))
    assert_perturbations_close(*results, batch, tolerance=1e-3)


def test_only_a_failure_to_build_falls_back(monkeypatch):
    select_backend, device = kernels.select_backend.__wrapped__, torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(fused, "check_toolchain", mock.Mock(side_effect=[RuntimeError("No C compiler"), None, None]))
    with pytest.warns(UserWarning, match="Triton cannot build.*C compiler"):
        assert select_backend(device) is functional
    monkeypatch.setattr(kernels, "select_backend", lambda _: select_backend(device))
    monkeypatch.setattr(fused, "detect", mock.Mock(side_effect=RuntimeError("launch failed")))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="launch failed"):
            kernels.detect(torch.rand(2, 4), torch.rand(2, 4), torch.tensor(0.1), 1)


def test_only_cuda_uses_the_assert_that_mps_lacks(monkeypatch):
    monkeypatch.setattr(torch, "_assert_async", mock.Mock(side_effect=NotImplementedError))
    reference, model = make_model_pair()
    hint_aug, (batch, labels) = HintAugment(reference, model), make_correct_batch(model)
    hint_aug(batch, labels)
    with pytest.raises(ValueError, match="labels from 0 to 4"):
        hint_aug(batch, labels + 5)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS")
def test_mps_matches_the_cpu():
    models = make_model_pair()
    batch, on_cpu = make_correct_batch(models[1]), HintAugment(*models)
    expected = [on_cpu(*batch) for _ in range(2)]
    on_mps = HintAugment(*(model.to("mps") for model in models))
    for images in expected:
        assert_perturbations_close(on_mps(*(tensor.to("mps") for tensor in batch)).cpu(), images, batch[0])


def test_registered_operators_pass_opcheck():
    scores = torch.rand(2, 4, 49, device=DEVICE)
    torch.library.opcheck(torch.ops.hintaug.detect, (*scores, 0.6, 3))
    images, _, strength, rows, patches, limits, _, columns = make_arguments((20, 27), (8, 8), 2)
    gradient = torch.randn(2, 2, 3, 8, 8, device=DEVICE)
    torch.library.opcheck(torch.ops.hintaug.patch_step, (images, gradient, strength, rows, patches, limits, columns))


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_ahead_of_time(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.programs.compile_kernels", str(capability)]
    subprocess.run(command, env=environment, check=True)
    # Two detectors, two pairs for the margin and one constant perturbation. Other batch sizes compiled nothing.
    assert len(list(tmp_path.rglob("*.cubin"))) == 7
