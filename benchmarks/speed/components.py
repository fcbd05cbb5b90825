"""Two components beside their lower bounds: the perturbation kernels, and `HintedDataset`'s feature pass."""

from functools import partial
from itertools import product
from statistics import fmean

import torch

from benchmarks.measure import DEVICE, Job, Ratio, time_interleaved
from benchmarks.workload import Setting, Workload
from hintaug_transforms import HintedDataset, functional, kernels
from hintaug_transforms.graphs import CudaBackend

Rows = list[dict[str, object]]

_GRAPH_REPEATS = 20


def time_perturbation(setting: Setting, rounds: int) -> Rows:
    """From the pixel gradient to the output, for half of the images and three quarters of their patches."""
    rows: Rows = []
    for batch_size, side in product((setting.batch // 4 or 1, setting.batch, 4 * setting.batch), (16, 14)):
        images, columns = torch.rand(batch_size, 3, setting.size, setting.size, device=DEVICE), setting.size // side
        indices = torch.arange(0, batch_size, 2, device=DEVICE)
        gradient, ones = torch.randn_like(images[indices]), torch.ones(len(indices), device=DEVICE)
        patches = torch.rand(len(indices), columns**2, device=DEVICE).topk(3 * columns**2 // 4).indices
        limits = torch.tensor([[0.1] * 3, [0.0] * 3, [1.0] * 3], device=DEVICE)
        cell_size = torch.tensor(4, device=DEVICE)
        arguments = (images, gradient, ones, indices, patches, limits, (side, side), columns, cell_size, ones)
        jobs: dict[str, Job] = {
            "copy": partial(torch.mul, images, 1),
            "ours": partial(kernels.perturb_patches, *arguments),
        }
        if DEVICE.type == "cuda":
            jobs["PyTorch"] = partial(functional.perturb_patches, *arguments)
            jobs = {name: _capture_job(job) for name, job in jobs.items()}
        seconds = time_interleaved(jobs, DEVICE, rounds)
        copy_seconds = seconds.pop("copy")
        microseconds = 1e6 * fmean(copy_seconds) / (_GRAPH_REPEATS if DEVICE.type == "cuda" else 1)
        row: dict[str, object] = {"batch": batch_size, "patch": side, "copy, µs": f"{microseconds:.0f}"}
        rows.append(
            row | {f"{name} against a copy": Ratio.from_samples(s, copy_seconds) for name, s in seconds.items()}
        )
    return rows


def _capture_job(job: Job) -> Job:
    """Inside a graph, a job's time is its device time and not the time to launch it."""

    def repeat_job() -> list[torch.Tensor]:
        for _ in range(_GRAPH_REPEATS):
            job()
        return []

    job()
    return CudaBackend(DEVICE).capture(repeat_job)[0]


def time_feature_pass(workload: Workload, rounds: int) -> Rows:
    """The pool is preprocessed in advance, so that image decoding counts on neither side."""
    network, batch_size = workload.reference, workload.setting.batch
    images = workload.batch.cpu().repeat(32 if DEVICE.type == "cuda" else 8, 1, 1, 1)
    labelled = [(image, index % 2) for index, image in enumerate(images[:batch_size])]
    jobs: dict[str, Job] = {
        "network": lambda: [network(batch.to(DEVICE)) for batch in images.split(batch_size)],
        "dataset": lambda: HintedDataset(
            network,
            labelled,
            list(images[batch_size:]),
            preprocess=torch.clone,
            batch_size=batch_size,
            check_pool=False,
        ),
    }
    with torch.no_grad(), workload.create_autocast():
        seconds = time_interleaved(jobs, DEVICE, rounds)
    ratio = Ratio.from_samples(seconds["dataset"], seconds["network"])
    return [{"images": len(images), "`HintedDataset` against the network alone": ratio}]
