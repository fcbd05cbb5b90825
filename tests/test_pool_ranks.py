"""`HintedDataset` in a distributed run. Each rank runs this module as a program."""

import os
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from hintaug_transforms.pseudolabel import ranks
from hintaug_transforms.pseudolabel.labelling import PoolLabels
from tests.pool_helpers import POOL_LABELS, create_dataset, create_images, create_pixel_network, get_state


def assert_equal_on_all_ranks(value):
    dist.all_gather_object(values := [None, None], value)
    assert values[0] == values[1]


def run_rank(rank, port):
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=120))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    torch.manual_seed(rank)
    network = create_pixel_network()
    network[1].weight.data += 2e-3 * torch.randn(48)  # rounding differences between devices
    if rank == 0:  # one rank alone, with as many images as below
        create_dataset(unlabelled=create_images(POOL_LABELS, seed=5), reference=network)
    dist.barrier()

    train = create_dataset(reference=network)
    assert_equal_on_all_ranks(get_state(train))
    train.relabel({0: 1})
    assert_equal_on_all_ranks(get_state(train))

    shard_labels = POOL_LABELS[::-1] if rank else POOL_LABELS
    assert create_dataset(unlabelled=create_images(shard_labels, seed=6)).predictions.tolist() == shard_labels

    features = torch.randn(300_000, 4, generator=torch.Generator().manual_seed(0))  # its payload exceeds 8 MB
    result = PoolLabels(torch.full((300_000,), rank), torch.rand(300_000), torch.ones(300_000, dtype=torch.bool), {})
    assert_equal_on_all_ranks(int(ranks.share_labels(result, [features], ()).predictions.sum()))
    dist.destroy_process_group()


def test_ranks_share_labels_and_never_wait_for_each_other():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    command = [sys.executable, "-m", "tests.test_pool_ranks", str(store.port)]
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    run_rank(rank=int(sys.argv[2]), port=int(sys.argv[1]))
