"""Gives all ranks of a distributed run the same labels, without a collective.

A collective would hang a program that builds the data set on one rank only. Instead, the first rank to finish
publishes its result in the process group's store, and each rank whose input is the same up to rounding adopts it.
"""

import hashlib
import io
import itertools
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import normalize

from hintaug_transforms.distributed import count_ranks
from hintaug_transforms.pseudolabel.labelling import PoolLabels

_SKETCH_WIDTH = 8
# Relative to the typical distance of an image's sketch from the mean. Unrelated images are about 1.4 apart.
_SKETCH_TOLERANCE = 0.25
_CHUNK_BYTES = 2**22  # TCPStore refuses a request of more than 8 MB


def share_labels(result: PoolLabels, features: Sequence[Tensor], options: object) -> PoolLabels:
    """The result that was published first for these `features` and an equal `repr(options)`. All are on the CPU."""
    if count_ranks() == 1:
        return result
    store: Any = dist.distributed_c10d._get_default_store()  # it has no public accessor
    projection = torch.randn(features[0].shape[1], _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    sketch = torch.cat([normalize(part) @ projection.float() for part in features])
    tolerance = _SKETCH_TOLERANCE * sketch.var(dim=0).sum().sqrt()
    torch.save((sketch, asdict(result)), buffer := io.BytesIO())
    payload, own_key = buffer.getvalue(), f"hintaug/{uuid.uuid4()}"
    for start in range(0, len(payload), _CHUNK_BYTES):
        store.append(own_key, payload[start : start + _CHUNK_BYTES])
    digest = hashlib.sha256(repr((sketch.shape, projection.shape, options)).encode()).hexdigest()
    for slot in itertools.count():
        key = store.compare_set(f"hintaug/{digest}/{slot}", "", own_key).decode()
        if key == own_key:
            break
        published_sketch, fields = torch.load(io.BytesIO(store.get(key)), weights_only=True)
        if (published_sketch - sketch).norm(dim=1).max() <= tolerance:
            store.delete_key(own_key)
            return PoolLabels(**fields)
    return result
