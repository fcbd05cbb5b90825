"""Small models, batches and assertions that the test files share."""

import copy
from contextlib import contextmanager

import timm
import torch
from torch import nn
from torch.testing import assert_close

NUM_CLASSES = 5
IMAGE_SIZE = 32
PATCH_SIZE = 8


def make_vit(name="vit_tiny_patch16_224", **overrides):
    options = {"img_size": IMAGE_SIZE, "patch_size": PATCH_SIZE, "embed_dim": 32, "depth": 3, "num_heads": 2}
    return perturb_parameters(timm.create_model(name, **(options | {"num_classes": NUM_CLASSES} | overrides)), 0.15)


def perturb_parameters(model, noise_std):
    """Add Gaussian noise to the trainable parameters in place. At initialisation, attention is almost uniform."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=noise_std)
    return model


def make_model_pair(noise_std=0.02, **overrides):
    """Return a reference and a tuned model, whose parameters differ by Gaussian noise of `noise_std`."""
    reference = make_vit(**overrides)
    return reference, perturb_parameters(copy.deepcopy(reference), noise_std)


def make_random_batch(batch_size=6, shape=(3, IMAGE_SIZE, IMAGE_SIZE), num_classes=NUM_CLASSES):
    return torch.rand(batch_size, *shape) * 1.8 - 0.9, torch.randint(num_classes, (batch_size,))


def make_correct_batch(compute_logits, batch_size=8, shape=(3, IMAGE_SIZE, IMAGE_SIZE)):
    """Return a batch labelled with the model's predictions. The defaults do not perturb a misclassified image."""
    batch = make_random_batch(batch_size, shape)[0]
    with torch.no_grad():
        return batch, compute_logits(batch).argmax(dim=1)


class LambdaModule(nn.Module):
    """A user-defined module whose forward is `forward_fn(self, images, **inputs)`."""

    def __init__(self, forward_fn, **attributes):
        super().__init__()
        self.forward_fn = forward_fn
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, images, **inputs):
        return self.forward_fn(self, images, **inputs)


def find_changed_images(result, batch):
    """Return a (B,) mask that is True for each image in which `result` differs from `batch`."""
    return (result != batch).flatten(1).any(dim=1)


def make_patch_mask(hints, batch):
    """Return a (B, 1, height, width) mask that is True inside `hints.patches`."""
    mask = torch.zeros(len(hints.patches), 1, *batch.shape[-2:], dtype=torch.bool, device=hints.patches.device)
    height, width = hints.patch_size
    for image_index, patch_indices in enumerate(hints.patches.tolist()):
        for row, column in (divmod(patch_index, hints.grid[1]) for patch_index in patch_indices):
            mask[image_index, :, row * height : (row + 1) * height, column * width : (column + 1) * width] = True
    return mask


def assert_perturbations_close(result, expected, batch, tolerance=0.02):
    """Assert a non-zero perturbation with a relative L1 error of at most `tolerance`. For computed magnitudes."""
    assert (expected != batch).any()
    assert (result - expected).abs().sum() <= tolerance * (expected - batch).abs().sum()


def assert_perturbations_match(result, expected, batch, min_fraction=0.995):
    """Assert that at least `min_fraction` of the perturbed values agree. A near-zero gradient can change sign."""
    is_perturbed = (expected != batch) | (result != batch)
    assert is_perturbed.any()
    assert ((result - expected).abs() < 1e-6)[is_perturbed].float().mean() >= min_fraction


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@contextmanager
def assert_unchanged(*modules):
    """Assert that the block changes no state, gradient, flag or hook count of the given models or augmenters."""
    snapshots = [_take_snapshot(module) for module in modules]
    yield
    for module, (expected_tensors, expected_attributes) in zip(modules, snapshots, strict=True):
        tensors, attributes = _take_snapshot(module)
        assert attributes == expected_attributes
        assert_equal(tensors, expected_tensors)


def _take_snapshot(root):
    tensors = {name: value.clone() for name, value in root.state_dict().items()}
    tensors |= {f"{name}.grad": p.grad.clone() for name, p in root.named_parameters() if p.grad is not None}
    attributes = {name: (id(p), p.requires_grad) for name, p in root.named_parameters()}
    for name, module in root.named_modules():
        hook_count = len(module._forward_hooks) + len(module._forward_pre_hooks) + len(module._backward_hooks)
        attributes[name] = (module.training, hook_count, getattr(module, "fused_attn", None))
    return tensors, attributes


def make_pattern(*terms):
    """Return a `pytest.raises` pattern that requires every regular expression in `terms`, in any order and case."""
    return "(?is)" + "".join(f"(?=.*(?:{term}))" for term in terms)


def set_bf16_support(monkeypatch, is_supported):
    """Override whether the CPU reports native bfloat16 instructions."""
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": is_supported}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
