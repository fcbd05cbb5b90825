import io

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from PIL import Image

from hintaug_transforms import HintAugment, HintedDataset, frozen_reference, plot
from tests.helpers import (
    LambdaModule,
    assert_equal,
    assert_unchanged,
    make_correct_batch,
    make_model_pair,
    make_patch_mask,
    make_random_batch,
    make_vit,
)

NAMES = [r"$\bad{$", "crème", "_under", "a<b>", "plain"]


def get_pixels(axes):
    return np.asarray(axes.images[0].get_array())


def get_caption(axes):
    return " ".join(axes.get_xlabel().split())


@pytest.mark.parametrize("channels", [1, 3])
def test_plot_hints_shows_the_values_of_preview(channels):
    models = make_model_pair(in_chans=channels, dynamic_img_size=True)
    hint_aug = HintAugment.paper(*models, p=0.1, eps=0.04, num_patches=3)
    batch, labels = make_random_batch(2, (channels, 32, 48))[0], torch.arange(2)
    with assert_unchanged(hint_aug):
        figure = plot.plot_hints(hint_aug, batch, labels, NAMES)
    figure.savefig(io.BytesIO(), dpi=30)  # raises if a name is parsed as mathtext
    hints, augmented = hint_aug.preview(batch, labels)
    for index, mask in enumerate(make_patch_mask(hints, batch)[:, 0]):
        image, attention, change, patches, perturbation, result = figure.axes[6 * index : 6 * index + 6]
        assert (image.get_xlabel(), result.get_xlabel()) == (NAMES[index], "")
        np.testing.assert_allclose(get_pixels(image)[..., 0], (batch[index, 0] + 1) / 2, atol=1e-6)
        np.testing.assert_allclose(get_pixels(result)[..., 0], (augmented[index, 0] + 1) / 2, atol=1e-6)
        np.testing.assert_array_equal(get_pixels(attention), hints.tuned_scores[index])
        np.testing.assert_allclose(get_pixels(change) + 1, (hints.tuned_scores / hints.reference_scores)[index], 1e-5)
        np.testing.assert_array_equal((get_pixels(patches) == get_pixels(image)).all(axis=2), mask)
        np.testing.assert_array_equal(get_pixels(perturbation)[..., 0] != 0.5, mask)
        assert get_caption(patches) == "3 of 24; others hatched"
        assert get_caption(perturbation) == "up to 10.2 levels of 255"
        assert get_caption(change) == f"divergence {hints.divergence[index]:.2g}"
        assert change.images[0].colorbar
        assert attention.images[0].colorbar.vmax < hints.tuned_scores[index].max()


@pytest.mark.parametrize(
    ("size", "options"), [(36, {"img_size": 36}), (28, {"dynamic_img_size": True, "dynamic_img_pad": True})]
)
def test_plot_hints_with_a_size_that_is_no_multiple_of_the_patch_size(size, options):
    models = make_model_pair(**options)
    figure = plot.plot_hints(HintAugment(*models, selection="all"), *make_random_batch(1, (3, size, size)))
    assert (get_pixels(figure.axes[3]) == get_pixels(figure.axes[0])).all(axis=2).sum() == min(size, 32) ** 2


def test_plot_hints_gives_the_reason_for_each_unchanged_image():
    reference, model = make_model_pair()
    batch, labels = make_correct_batch(model, 4)
    labels[1], labels[2], batch[3, 0, 0, 0] = -100, (labels[2] + 1) % 5, torch.nan
    figure = plot.plot_hints(HintAugment(reference, model), batch, labels)
    figure.savefig(io.BytesIO(), dpi=30)
    captions = [get_caption(axes) for axes in figure.axes[5:24:6]]
    assert captions[:2] == ["", "unchanged: the label is -100"]
    assert captions[2].startswith("unchanged: no positive margin (-")
    assert captions[3] == "unchanged: the image has non-finite values"


@pytest.mark.parametrize(
    ("options", "head_weight", "reason"),
    [
        ({"eps": 0}, None, "eps is 0"),
        ({"margin_share": 0}, None, "margin_share is 0"),
        ({"patch_transform": torch.clone, "mean": 0, "std": 1}, None, "patch_transform changed no pixel"),
        ({}, 0.0, "the gradient is zero"),
        ({"strength": "constant"}, 0.0, "the gradient is zero"),
        ({}, torch.nan, "the logits are not finite"),
        ({"strength": "constant"}, torch.nan, "the logits are not finite"),
    ],
)
def test_plot_hints_gives_reasons_from_the_options_and_the_model(options, head_weight, reason):
    reference, model = make_model_pair()
    hint_aug, batch = HintAugment(reference, model, **options), torch.rand(1, 3, 32, 32)
    hint_aug.inspect(batch, torch.tensor([0]))
    if head_weight is not None:
        torch.nn.init.constant_(model.head.weight, head_weight)
    figure = plot.plot_hints(hint_aug, batch, model(batch).argmax(dim=1))
    assert get_caption(figure.axes[5]).startswith(f"unchanged: {reason}")


def test_figures_are_registered_with_pyplot_only_by_show(monkeypatch):
    figures = [
        plot.plot_hints(HintAugment(*make_model_pair()), *make_random_batch(1)),
        plot.plot_confusion(torch.rand(3, 3)),
    ]
    assert not pyplot.get_fignums()
    shown_figures = []
    monkeypatch.setattr(pyplot, "show", lambda: shown_figures.append(pyplot.gcf()))
    for figure in figures:
        figure.show()
    pyplot.close("all")
    assert shown_figures == figures


@pytest.mark.filterwarnings("ignore:No image was added")
def test_plot_additions_shows_shots_file_names_counts_and_reasons(tmp_path):
    rng, names = np.random.default_rng(0), ["$a^$", "b", "c"]
    for name, prototype in zip(names, rng.uniform(50, 200, (3, 8, 8, 3)), strict=True):
        for directory, image_count in ((tmp_path / "shots" / name, 2), (tmp_path / "pool", 12)):
            directory.mkdir(parents=True, exist_ok=True)
            for index in range(image_count):
                pixels = rng.normal(prototype, 8).clip(0, 255).astype("uint8")
                Image.fromarray(pixels).save(directory / f"{name}{directory.parent == tmp_path:d}_{index}.png")
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LayerNorm(192))
    train = HintedDataset(
        network,
        tmp_path / "shots",
        tmp_path / "pool",
        preprocess=lambda x: torch.tensor(np.array(x)).permute(2, 0, 1) / 255,
    )
    train.relabel({0: 0} | dict.fromkeys(range(24, 36), -100))
    figure = plot.plot_additions(train, count=2)
    figure.savefig(io.BytesIO(), dpi=30)

    added = [index for index in range(1, 12) if train.labels[index] == 0]
    ranked = sorted(added, key=lambda index: -train.confidence[index])
    paths = [*train.labelled.paths[:2], *(train.paths[index] for index in ranked[:2] + ranked[-2:])]
    panels = [axes for axes in figure.axes[:8] if axes.images]
    for axes, path in zip(panels, paths, strict=True):
        np.testing.assert_allclose(get_pixels(axes), np.array(Image.open(path)) / 255, atol=1e-6)
        assert axes.get_xlabel().splitlines()[0] == path.name
    assert panels[-1].get_xlabel().endswith(f"\n{train.confidence[ranked[-1]]:.2f}")
    assert panels[0].get_ylabel() == f"$a^$\n2 labelled\n{len(added)} added\n1 corrected"
    assert figure.axes[16].get_ylabel() == "c\n2 labelled\n0 added"
    assert figure.axes[19].texts[0].get_text().split() == train.reasons[2].split()


@pytest.mark.parametrize("key", [int, str])
def test_class_names_by_index(key):
    names, confusion = {key(index): NAMES[index] for index in (3, 1, 0, 2, 4)}, torch.rand(5, 5)
    assert plot.most_confused(confusion, names) == plot.most_confused(confusion, NAMES)
    with pytest.raises(ValueError, match="by index"):
        plot.most_confused(confusion, {name: index for index, name in enumerate(NAMES)})


def test_plot_hints_with_additional_inputs_and_multilabel_targets():
    model = LambdaModule(lambda module, images, shift: module.vit(images) + shift, vit=make_vit())
    hint_aug, labels = HintAugment(frozen_reference(model), model, multilabel=True), torch.eye(5)[:3].roll(1, 1)
    labels[0, 4] = 1
    figure = plot.plot_hints(hint_aug, make_random_batch(3)[0], labels, NAMES, max_images=2, shift=torch.randn(3, 5))
    assert figure.axes[0].get_xlabel() == "crème, plain"


def test_preview_is_what_a_call_returns():
    hint_aug, batch = HintAugment.paper(*make_model_pair(), objective="random"), make_random_batch()
    assert_equal(hint_aug.preview(*batch)[1], hint_aug(*batch))


def test_most_confused_reads_columns_and_skips_unseen_classes():
    confusion = torch.tensor([[9.0, 3, 0], [1, 9, 0], [4, 1, 0]])
    pairs = plot.most_confused(confusion, ["a", "b", "c"])
    assert [(*names, round(weight, 2)) for *names, weight in pairs] == [
        ("a", "c", 0.8), ("b", "a", 0.75), ("b", "c", 0.25), ("a", "b", 0.2),
    ]  # fmt: skip
    assert plot.plot_confusion(confusion).axes[0].images[0].get_array()[2, 0] == pytest.approx(0.8)


def test_plot_confusion_with_special_characters_and_many_classes():
    plot.plot_confusion(torch.rand(5, 5), NAMES).savefig(io.BytesIO())
    confusion = torch.rand(1500, 1500)
    confusion[7, 1400] = 100
    tick_labels = [label.get_text() for label in plot.plot_confusion(confusion).axes[0].get_xticklabels()]
    assert {"7", "1400"} < set(tick_labels)
    assert len(tick_labels) <= 40


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="not seen an image"):
        plot.plot_confusion(HintAugment(*make_model_pair()).confusion)
    with pytest.raises(ValueError, match="3 class names, got 5"):
        plot.most_confused(torch.rand(3, 3), NAMES)
