"""The feature pass: one batched run of the reference over a source of images."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from PIL import Image
from torch import Tensor, nn
from tqdm.auto import tqdm

from hintaug_transforms.models.handle import ModelHandle, get_autocast_dtype, get_class_names, run_frozen, set_autocast
from hintaug_transforms.models.reference import FrozenReference
from hintaug_transforms.pseudolabel.loading import PreprocessedImages, Record, create_loader
from hintaug_transforms.pseudolabel.preprocessing import Preprocess, Preprocessing, find_preprocessing, get_image_mode
from hintaug_transforms.pseudolabel.reader import FeatureReader
from hintaug_transforms.pseudolabel.samples import ImageSource

T = TypeVar("T")

# A JPEG file is decoded with at least this multiple of the input's side, which covers the usual crop fractions.
_DRAFT_MARGIN = 1.5
# How much an image's features may differ between two passes, relative to their distance from another image's.
_REPEAT_TOLERANCE = 0.1


class FeatureExtractor:
    """Runs a reference over images, and leaves the reference and the global random state unchanged.

    Attributes:
        device: The reference's device.
        image_mode: The PIL mode that the reference takes.
    """

    _reader: FeatureReader
    _images: PreprocessedImages
    _width: int

    def __init__(self, reference: nn.Module, preprocess: Preprocess | None) -> None:
        if not isinstance(reference, nn.Module):
            raise TypeError(f"reference must be an nn.Module, got {type(reference).__name__}.")
        if next(reference.parameters(), None) is None:
            raise ValueError(f"reference must be a pretrained network, but {type(reference).__name__} has no weights.")
        self._network = ModelHandle(
            reference.network if isinstance(reference, FrozenReference) else reference, "reference"
        )
        self._network.refresh()
        self.device, self.image_mode = self._network.device, get_image_mode(self._network.modules)
        self._has_user_preprocess = preprocess is not None
        self._preprocessing = Preprocessing(preprocess) if preprocess else find_preprocessing(self._network.modules)
        self._normalize = self._preprocessing.create_normalizer(self.device, self._network.dtype)

    def trace(self, source: ImageSource) -> None:
        """Find the features in passes over two images of `source`. It must precede `extract`."""
        self._run_frozen(lambda: self._trace(source))

    def extract(self, source: ImageSource, batch_size: int, num_workers: int | None) -> tuple[Tensor, list[Record]]:
        """The (images, width) float32 features on the CPU, with zeros for unreadable images, and each one's record."""
        loader = create_loader(replace(self._images, source=source), batch_size, num_workers, self.device)
        records: list[Record] = []

        def compute_features() -> Tensor:
            # Nothing in the loop reads from the device, so decoding overlaps with the network.
            rows, row_count = torch.empty(len(source), self._width, dtype=torch.float32, device=self.device), 0
            with tqdm(total=len(source), desc=source.name, unit="image", delay=1) as progress:
                for batch in loader:
                    if batch.images is not None:
                        rows[row_count : row_count + len(batch.images)] = self._reader(self._normalize(batch.images))
                        row_count += len(batch.images)
                    records.extend(batch.records)
                    progress.update(len(batch.records))
            return rows[:row_count].cpu()

        features = rows = self._run_frozen(compute_features)
        source.paths = [record.path for record in records]
        if len(rows) < len(source):
            features = rows.new_zeros(len(source), self._width)
            features[[index for index, record in enumerate(records) if record.error is None]] = rows
        if not (is_finite := features.sum(dim=1).isfinite()).all():
            index = int(is_finite.byte().argmin())
            name = source.paths[index] or f"{source.name}[{index}]"
            raise ValueError(f"reference gives NaN or infinite features for {name}.")
        return features, records

    def _trace(self, source: ImageSource) -> None:
        self._images = self._configure_images(source)
        probes = [pixels for pixels, _ in (self._images[0], self._images[len(source) - 1]) if pixels is not None]
        self._create_reader(self._normalize(torch.stack(probes)))

    def _configure_images(self, source: ImageSource) -> PreprocessedImages:
        """Derive the settings of the pass from the first labelled image."""
        image, is_custom = source.decode_sample(source.read_sample(0), 0), self._has_user_preprocess
        # If the labelled images are PIL images, float tensors in the pool have been preprocessed already.
        accepts_any_input = is_custom and not isinstance(image, Image.Image)
        images = PreprocessedImages(source, self._preprocessing.convert, is_custom, accepts_any_input)
        pixels = images.preprocess_image(image, 0)
        return replace(
            images,
            uses_cuda=pixels.is_cuda or getattr(image, "is_cuda", False),
            # The user's preprocess may depend on the image's scale, so it always gets the full size.
            min_side=None if is_custom else round(_DRAFT_MARGIN * max(pixels.shape[-2:])),
            expected_shape=pixels.shape,
        )

    def _create_reader(self, batch: Tensor) -> None:
        try:
            self._reader = FeatureReader(self._get_forward(), self._network.modules, batch.clone())
            (first, other), (repeated, _) = self._reader(batch.clone()), self._reader(batch)
        except Exception as error:
            raise ValueError(
                f"Cannot get features from reference ({type(self._network.model).__name__}) for a batch of shape "
                f"{tuple(batch.shape)}: {str(error).rstrip('.')}. reference(images) must return features or logits. "
                "Pass the vision backbone as reference, or preprocess= if it takes another input."
            ) from error
        if (first - repeated).norm() > _REPEAT_TOLERANCE * (first - other).norm() + 1e-5 * first.norm():
            raise ValueError(
                "reference must be deterministic in eval mode, but two passes over one image gave different features. "
                "For a model that masks patches, such as ViTMAE, load it with mask_ratio=0."
            )
        self._width = len(first)

    def _get_forward(self) -> Callable[[Tensor], object]:
        model = self._network.model
        # The forward of a dual encoder, and that of a peft model with a task type, takes input_ids first.
        forward = getattr(model, "get_image_features", None)
        if forward is None and "PeftModel" in get_class_names(model):
            forward = model if getattr(model, "main_input_name", None) == "pixel_values" else None
        return model if forward is None else lambda images: forward(pixel_values=images)

    def _run_frozen(self, function: Callable[[], T]) -> T:
        precision = get_autocast_dtype(self.device)

        def run_seeded() -> T:
            torch.default_generator.manual_seed(0)  # a random preprocess gives the same result on every rank
            set_autocast(self.device, precision)
            return function()

        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            return run_frozen([self._network], self.device, run_seeded)
