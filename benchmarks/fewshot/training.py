"""The training loop and the evaluation of one run."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.fewshot.arms import ARMS
from benchmarks.fewshot.backbones import Backbone
from benchmarks.fewshot.batches import Batch
from benchmarks.fewshot.runs import Run
from benchmarks.measure import read_clock


def train_model(
    run: Run, backbone: Backbone, num_classes: int, batches: Iterable[Batch], step_count: int
) -> tuple[nn.Module, float]:
    """Return the tuned model and the duration of its training loop. The initial weights depend on `run.seed`."""
    torch.manual_seed(run.seed)
    model = backbone.create_model(run.tuning, num_classes).train()
    arm = ARMS[run.arm]
    hint_aug = arm.create_augmenter(backbone.reference, model, run.options, backbone.normalization, run.seed + 1)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer: torch.optim.Optimizer
    if run.optimizer == "sgd":
        optimizer = torch.optim.SGD(parameters, run.lr, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(parameters, run.lr, weight_decay=0.05, fused=True)
    # OneCycleLR divides by zero if the warm-up is exactly one step long.
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, run.lr, total_steps=step_count, pct_start=0.1001, cycle_momentum=False
    )
    start_time = read_clock(backbone.device)
    for images, labels in _transfer_batches(backbone, batches):
        with backbone.autocast():
            if hint_aug is not None:
                images = hint_aug(images, labels)
            loss = cross_entropy(model(images).float(), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model.eval(), read_clock(backbone.device) - start_time


@torch.no_grad()
def compute_outputs(network: nn.Module, backbone: Backbone, batches: Iterable[Batch]) -> Tensor:
    with backbone.autocast():
        return torch.cat([network(images) for images, _ in _transfer_batches(backbone, batches)]).float().cpu()


def _transfer_batches(backbone: Backbone, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield normalised batches on the backbone's device. A copy from pinned memory does not synchronise."""
    is_cuda = backbone.device.type == "cuda"
    for batch in batches:
        images, labels = (x.pin_memory().to(backbone.device, non_blocking=True) if is_cuda else x for x in batch)
        yield backbone.normalize_images(images), labels
