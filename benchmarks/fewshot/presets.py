"""The paper's experiments, as values for the command-line options."""

from typing import Any

_DATA = [f"torchvision:{name}" for name in ("food101", "pets", "cars", "flowers102", "aircraft")]
_PAPER: dict[str, Any] = {
    "model": "vit_base_patch16_224.augreg_in21k",
    "size": 224,
    "recipe": "standard",
    "arms": ["standard", "paper"],
    "epochs": 100,
    "batch_size": 256,
    "optimizer": "sgd",
    "lr": [0.01],
    "seeds": [0, 1, 2],
    "tuning": ["adapter"],
    "shots": [8],
    "data": _DATA[:1],
}
_OVERRIDES: dict[str, dict[str, Any]] = {
    "protocol": {
        "arms": ["standard", "paper", "none"],
        "data": _DATA,
        "tuning": ["lora", "adapter", "vpt"],
        "shots": [1, 2, 4, 8, 12, 16],
    },
    "table1": {"variants": ["patch_transform=randaugment", "selection=random"], "data": _DATA[:3]},
    "table2": {"variants": ["selection=all", "objective=untargeted", "objective=random"], "shots": [4, 8, 16]},
    "table3": {"variants": [f"eps={eps}" for eps in (0.01, 0.005, 0.0002, 0.0001)]},
    "table4": {
        "variants": [*(f"num_patches={count}" for count in (2, 3, 8, 32)), "selection=all"],
        "data": _DATA,
        "tuning": ["vpt"],
    },
}
PRESETS = {name: _PAPER | overrides for name, overrides in _OVERRIDES.items()}
