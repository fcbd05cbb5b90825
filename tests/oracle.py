"""Eq. 2 to 7 for a timm ViT, one image at a time, with no code from the package."""

import copy
from types import SimpleNamespace

import torch


def compute_attention(vit, image, layer):
    """Return the (heads, tokens, tokens) weights of timm's unfused attention."""
    vit = copy.deepcopy(vit).eval()
    captured = []
    attention = vit.blocks[layer].attn
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda module, args, output: captured.append(output[0].detach()))
    vit(image[None])
    return captured[0]


def compute_score_map(vit, image, layer, query):
    attention, num_prefix_tokens = compute_attention(vit, image, layer), vit.num_prefix_tokens
    if query == "mean":
        return sum(head.mean(dim=0)[num_prefix_tokens:] for head in attention)
    return sum(head[0 if query == "cls" else num_prefix_tokens + query, num_prefix_tokens:] for head in attention)


def compute_paper_outputs(
    reference, model, batch, labels, confusion, *, eps=0.001, threshold=0.1, num_patches=1, layer=None, query=None,
    mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), objective="softmax", strength="constant",
):  # fmt: skip
    """Return the augmented images and the intermediate values. Updates `confusion` in place."""
    model = copy.deepcopy(model).eval()
    height, width = model.patch_embed.patch_size
    rows, columns = model.patch_embed.dynamic_feat_size(batch.shape[2:])
    layer = len(model.blocks) * 4 // 12 if layer is None else layer
    query = (rows - 1) // 2 * columns + (columns - 1) // 2 if query is None else query
    outputs = SimpleNamespace(
        images=batch.clone(), overfit=[], patches=[], target=[], reference_scores=[], tuned_scores=[]
    )

    for image, label in zip(batch, labels, strict=True):
        logits = model(image[None])[0].detach()
        confusion[:, label] += logits - logits.min()

    for index, (image, label) in enumerate(zip(batch, labels, strict=True)):
        reference_scores, tuned_scores = (compute_score_map(vit, image, layer, query) for vit in (reference, model))
        overfit = bool((reference_scores - tuned_scores).abs().sum() >= threshold * reference_scores.abs().sum())
        priority = (reference_scores - tuned_scores).abs() if overfit else tuned_scores
        patches = sorted(range(len(tuned_scores)), key=lambda patch: -priority[patch])[:num_patches]

        target = confusion[:, label] / (confusion[:, label].sum() - confusion[label, label])
        target[label] = 0
        pixels = image.clone().requires_grad_()
        log_probabilities = model(pixels[None])[0].log_softmax(dim=0)
        if objective == "untargeted":
            loss = log_probabilities[label]
        else:
            loss = -((target.softmax(dim=0) if objective == "softmax" else target) * log_probabilities).sum()
        (gradient,) = torch.autograd.grad(loss, pixels)

        scale = log_probabilities[label].exp().item() ** 2 if strength == "confidence" else 1

        for row, column in (divmod(patch, columns) for patch in patches):
            for channel in range(len(image)):
                region = (channel, slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width))
                perturbed = image[region] - scale * eps / std[channel] * gradient[region].sign()
                channel_min, channel_max = -mean[channel] / std[channel], (1 - mean[channel]) / std[channel]
                outputs.images[index][region] = perturbed.clamp(channel_min, channel_max)
        for name, value in zip(
            ("overfit", "patches", "target", "reference_scores", "tuned_scores"),
            (overfit, patches, target, reference_scores, tuned_scores),
            strict=True,
        ):
            getattr(outputs, name).append(value)
    return outputs


def compute_default_output(compute_logits, batch, labels, mask, cell_size, margin_share, eps=32 / 255):
    """Apply the default perturbation of docs/method.md inside `mask`. `cell_size` must divide the patch size."""
    channel_min, channel_max = (reduce(batch, dim=(0, 2, 3))[:, None, None] for reduce in (torch.amin, torch.amax))
    max_perturbation, results = eps * (channel_max - channel_min), []
    for image, label, image_mask in zip(batch, labels.tolist(), mask, strict=True):
        pixels = image.clone().requires_grad_()
        logits = compute_logits(pixels[None])[0]
        gaps = logits[label] - torch.cat([logits[:label], logits[label + 1 :]])
        margin = gaps.min().item()
        (gradient,) = torch.autograd.grad((-4 * gaps.detach() / abs(margin)).softmax(dim=0) @ gaps, pixels)
        pooled = torch.nn.functional.avg_pool2d(gradient, cell_size)
        direction = torch.kron(pooled.contiguous(), torch.ones(cell_size, cell_size)).sign() * image_mask
        strength = min(1, margin_share * max(margin, 0) / (gradient * direction * max_perturbation).sum().item())
        results.append((image - strength * max_perturbation * direction).clamp(channel_min, channel_max))
    return torch.stack(results)
