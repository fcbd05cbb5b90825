"""Run under torchrun: trains with DDP or FSDP2, and compares every step with one process on the joined batch."""

import copy
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.functional import cross_entropy, one_hot
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from benchmarks.tuning import apply_lora
from hintaug_transforms import HintAugment, frozen_reference
from tests.helpers import (
    assert_equal,
    assert_perturbations_match,
    find_changed_images,
    make_correct_batch,
    make_random_batch,
    make_vit,
    perturb_parameters,
)

NUM_CLASSES = 300


def shard_model(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in list(model.modules()):
        if type(module).__name__ == "Block":
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check_matches_single_process(strategy):
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = perturb_parameters(apply_lora(make_vit(num_classes=NUM_CLASSES)), 0.05)
    local_model, reference = copy.deepcopy(model), frozen_reference(model)
    if strategy == "sharded reference":
        reference = shard_model(copy.deepcopy(reference.network))
    model = DistributedDataParallel(model) if strategy == "ddp" else shard_model(model)
    options = {"momentum": 0.9, "eps": 0.01, "objective": "confusion"}
    hint_aug = HintAugment.paper(reference, model, chunk_size=3, **options)
    local_aug = HintAugment.paper(frozen_reference(local_model), local_model, sync_ranks=False, **options)
    optimizers = [torch.optim.SGD(vit.parameters(), lr=0.02) for vit in (model, local_model)]

    for step, batch_sizes in enumerate([(0, 2), (4, 4), (7, 1), (0, 0), (3, 0), (2, 3)]):
        batch, labels = make_random_batch(sum(batch_sizes), num_classes=8)
        rank_batch, rank_labels = batch.split(batch_sizes)[rank], labels.split(batch_sizes)[rank]
        soft = step == 5 and rank == 0
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
            result = hint_aug(rank_batch, one_hot(rank_labels, NUM_CLASSES).float() if soft else rank_labels)
        assert 0 < sum(call.args[1].numel() for call in gather.call_args_list) <= 2 * max(batch_sizes) * NUM_CLASSES + 3

        expected = local_aug(batch, labels)
        assert_close(hint_aug.confusion, local_aug.confusion, rtol=1e-4, atol=1e-4)
        assert_same_on_all_ranks(hint_aug.confusion)
        if len(result):
            assert_perturbations_match(result, expected.split(batch_sizes)[rank], rank_batch, min_fraction=0.99)
        if all(batch_sizes):
            # Ranks average their gradients. The second call runs between backward() and optimizer.step().
            cross_entropy(model(expected.split(batch_sizes)[rank]), rank_labels, reduction="sum").backward()
            (cross_entropy(local_model(expected), labels, reduction="sum") / 2).backward()
            hint_aug(rank_batch, rank_labels), local_aug(batch, labels), hint_aug.inspect(rank_batch, rank_labels)
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
    for parameter, expected_parameter in zip(model.parameters(), local_model.parameters(), strict=True):
        assert_close(
            parameter if strategy == "ddp" else parameter.full_tensor(), expected_parameter, rtol=1e-4, atol=1e-4
        )

    low_p_aug = HintAugment.paper(reference, model, p=0.3, generator=torch.Generator().manual_seed(rank))
    for _ in range(12):
        low_p_aug(*make_random_batch(1))
    assert 0 < low_p_aug.stats.images < 12
    assert_same_on_all_ranks(low_p_aug.confusion)

    default_aug, sample = HintAugment(reference, model, p=0.5), make_correct_batch(local_model)
    for batch_size in (rank, 1 - rank):
        default_aug(*(tensor[:batch_size] for tensor in sample))
    assert find_changed_images(default_aug(*sample), sample[0]).sum() == 4


def check_defaults_with_ddp():
    """Ranks select different images and run no collective, so their step counts may differ."""
    torch.manual_seed(0)
    model = perturb_parameters(apply_lora(make_vit()), 0.05)
    batch, labels = make_correct_batch(model, 32)
    hint_aug = HintAugment(frozen_reference(model), model := DistributedDataParallel(model), p=0.5)
    selection_counts = find_changed_images(hint_aug(batch, labels), batch).byte()
    dist.all_reduce(selection_counts)
    assert (selection_counts == 1).any()

    with model.join(), mock.patch.object(dist, "all_gather", side_effect=AssertionError):
        for _ in range(1 + 2 * dist.get_rank()):
            cross_entropy(model(hint_aug(batch, labels)), labels).backward()
    assert hint_aug.stats.images == 16 * (2 + 2 * dist.get_rank())


def check_fsdp1_is_rejected():
    model = make_vit()
    reference = frozen_reference(model)
    with pytest.raises(ValueError, match=r"FSDP1.*fully_shard"):
        HintAugment(reference, FullyShardedDataParallel(model, device_id=torch.device("cpu")))(*make_random_batch())


def assert_same_on_all_ranks(tensor):
    rank_0_tensor = tensor.contiguous().clone()
    dist.broadcast(rank_0_tensor, src=0)
    assert_equal(tensor, rank_0_tensor)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for name in ("ddp", "fsdp", "sharded reference"):
        check_matches_single_process(name)
    check_defaults_with_ddp()
    check_fsdp1_is_rejected()
    # With NCCL, batch sizes are exchanged over a second process group.
    with mock.patch.object(dist, "get_backend", return_value="nccl"):
        check_matches_single_process("ddp")
    print(f"rank {dist.get_rank()} passed", file=sys.stderr)
    dist.destroy_process_group()
