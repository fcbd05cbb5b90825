"""The module that users call. A call has four parts: plan, sample, compute and update."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any, Literal, Self, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.data import get_worker_info

from hintaug_transforms import config, distributed, graphs, pixels, validation
from hintaug_transforms.config import OPTION_NAMES, Options
from hintaug_transforms.confusion import select_classes
from hintaug_transforms.core import CoreInputs, CoreOutputs, compute
from hintaug_transforms.hints import Hints, Stats
from hintaug_transforms.models.handle import get_autocast_dtype, run_frozen
from hintaug_transforms.models.inputs import Forward
from hintaug_transforms.models.logits import guess_num_logits
from hintaug_transforms.models.pair import ModelPair
from hintaug_transforms.planning import ExecutionPlan, build_plan, count_classes
from hintaug_transforms.sampling import Draws, sample_draws
from hintaug_transforms.state import KEYS, VERSION, State, create_sums
from hintaug_transforms.tensors import detach_tensor, to_device
from hintaug_transforms.transform import HintTransform, InputsGetter, LabelsGetter

Constructor = TypeVar("Constructor", bound=Callable[..., None])
Mode = Literal["train", "inspect", "preview"]


def _suggest_options(constructor: Constructor) -> Constructor:
    """Make the TypeError for an unknown keyword name the nearest option."""

    @functools.wraps(constructor)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        config.check_names(kwargs.keys() - {"reference", "model", "forward", "generator"}, TypeError)
        constructor(*args, **kwargs)

    return cast(Constructor, wrapper)


class HintAugment(nn.Module):
    """Hint-Aug (Yu et al., CVPR 2023): push the patches that a ViT over-fits on toward easily confused classes.

    Call it in the training loop on a normalised batch: `batch = hint_aug(batch, labels)`. It changes neither
    its input nor the two models, and in `eval()` it is the identity. By default each image's perturbation removes
    a share of the model's margin on that image. `HintAugment.paper` has the paper's settings.

    Every option after `generator` is also an attribute: `hint_aug.p = 0.2` is checked, and holds from the next call.

    Args:
        reference: The pretrained ViT. See `frozen_reference`. None disables the detector, so that any image model
            works: the patches are then drawn at random.
        model: The model that is being tuned.
        forward: `forward(model, images, **inputs)` gives the logits, if `model(images, **inputs)` does not.
        generator: A CPU generator for all random choices. None makes a private one, seeded from
            `torch.initial_seed()`, whose draws differ between the ranks of a distributed run.
        p: The probability that an image is augmented.
        strength: How much of `eps` an image gets: "margin" (what takes `margin_share` of its margin), "confidence"
            (the square of its true class's probability) or "constant" (all of it).
        margin_share: The share of the lead of an image's true class over the next one that its perturbation removes.
        eps: The largest perturbation, for pixels from 0 to 1. None is 32/255 of the batch's own range, or 0.003 if
            `strength` is not "margin".
        objective: Which direction: "untargeted" (toward the classes that are nearest for this image), "softmax"
            (Eq. 7 as written), "confusion" (Eq. 6's label directly), "random" (toward a random other class) or
            "noise" (random signs).
        cell_sizes: Each call draws one of these, and moves square cells of that many pixels as one.
        num_patches: How many patches of an image are changed. A float is a share of all patches.
        selection: Which patches: "detector" (Eq. 3 and 4), "random" or "all".
        layer: The index of the block whose attention is read. "early" is block 1, and None a third of the depth.
        query: Whose attention is read: "center" (the centre patch), "cls" (the class token), "mean" (the
            mean over all tokens), or a patch's row-major index.
        threshold: The divergence from which an image is flagged (Eq. 3).
        momentum: The share of a class's confusion that is kept for each new image of that class. None
            keeps all, which is Eq. 5's plain sum.
        multilabel: If True, each logit is an independent binary label.
        mean: The mean that the batch was normalised with. The defaults need none. Where `eps`, `strength` or
            `patch_transform` do, None takes it from a timm model's data config.
        std: The standard deviation, likewise.
        low_precision: Whether float32 models may run in bfloat16, on a CPU that is fast at it. Inside your
            own autocast, that decides.
        patch_transform: A transform to apply instead of FGSM. It gets all chosen patches as one batch,
            with pixels from 0 to 1.
        chunk_size: The most images that go through a model at once. Splitting costs a further forward pass.
        sync_ranks: Whether the ranks of a distributed run share one confusion where the objective reads it.
        num_classes: The number of logits. Only for tools that need the state's shape before the first call, or
            where an error asks for it.
        patch_size: Only for a ViT that embeds patches without a convolution. Without a reference, None is 16.
        num_prefix_tokens: Only for a model whose token layout cannot be traced: the number of tokens before
            the patches, or a tuple of the reference's and the model's.
        cuda_graph: Whether a call is captured and replayed as a CUDA graph. True replays, and raises
            RuntimeError where it cannot. False and, in this release, None run eagerly. See `graph_status`.

    Shape:
        - batch: (B, channels, height, width), floating point.
        - labels: (B,) or (B, 1) class indices, or (B, classes) weights. -100 leaves its image alone.
        - inputs: keywords for the model. A tensor with B rows follows its images.
        - output: as the batch.

    Example:
        >>> import timm, torch
        >>> from hintaug_transforms import HintAugment, frozen_reference
        >>> model = timm.create_model("test_vit", num_classes=5)
        >>> hint_aug = HintAugment(frozen_reference(model), model)
        >>> batch, labels = torch.randn(8, 3, 160, 160), torch.randint(5, (8,))
        >>> hint_aug(batch, labels).shape
        torch.Size([8, 3, 160, 160])
        >>> hint_aug.inspect(batch, labels).patches.shape
        torch.Size([8, 75])
        >>> hints, augmented = hint_aug.preview(batch, labels)
        >>> list(hint_aug.as_transform()({"image": batch, "label": labels}))
        ['image', 'label']
        >>> HintAugment.paper(frozen_reference(model), model, p=0.5).eps
        0.001
    """

    _options: Options
    _scalars: Tensor  # the options that `compute` takes as data

    @_suggest_options
    def __init__(
        self,
        reference: nn.Module | None,
        model: nn.Module,
        *,
        forward: Forward | None = None,
        generator: torch.Generator | None = None,
        p: float = 0.5,
        strength: config.Strength = "margin",
        margin_share: float = 0.5,
        eps: float | None = None,
        objective: config.Objective = "untargeted",
        cell_sizes: tuple[int, ...] = (1, 2, 4, 8, 16),
        num_patches: int | float = 0.75,
        selection: config.Selection = "detector",
        layer: int | Literal["early"] | None = "early",
        query: config.Query | int = "center",
        threshold: float = 0.001,
        momentum: float | None = None,
        multilabel: bool = False,
        mean: config.Statistic | None = None,
        std: config.Statistic | None = None,
        low_precision: bool = True,
        patch_transform: Callable[[Tensor], Tensor] | None = None,
        chunk_size: int | None = None,
        sync_ranks: bool = True,
        num_classes: int | None = None,
        patch_size: int | tuple[int, int] | None = None,
        num_prefix_tokens: int | tuple[int, int] | None = None,
        cuda_graph: bool | None = None,
    ) -> None:
        options = Options(**{name: value for name, value in locals().items() if name in OPTION_NAMES})
        super().__init__()
        if generator is not None and generator.device.type != "cpu":
            raise ValueError(f"generator.device must be 'cpu', got '{generator.device}'.")
        self._models, self._preset = ModelPair(reference, model, forward), _DEFAULTS
        self._set_options(options)
        self._normalisation = self._find_normalisation(options)
        # The offset keeps these draws from repeating the data loader's.
        self.generator = generator or torch.Generator().manual_seed((torch.initial_seed() + 1) % 2**63)
        self._has_private_generator, self._has_checked_values = generator is None, False
        self._state, self._graphs, self._thread_id = State(), graphs.GraphCache(), threading.get_ident()

    @classmethod
    def paper(cls, reference: nn.Module | None, model: nn.Module, **options: Any) -> Self:
        """The paper's method and settings, with the exact gradient. Takes the same options, to override them."""
        hint_aug = cls(reference, model, **{name: options.pop(name) for name in options.keys() - set(OPTION_NAMES)})
        hint_aug._preset = dataclasses.replace(_DEFAULTS, **config.PAPER)
        hint_aug._set_options(dataclasses.replace(hint_aug._preset, **options))
        hint_aug._normalisation = hint_aug._find_normalisation(hint_aug._options)
        return hint_aug

    @torch.compiler.disable
    def forward(self, batch: Tensor, labels: Tensor, **inputs: Any) -> Tensor:
        if not self.training:
            return batch
        generator_state = self.generator.get_state()
        try:
            result = self._call(batch, labels, inputs, self.generator, "train")[1]
        except BaseException:
            self.generator.set_state(generator_state)
            raise
        return result if type(batch) is Tensor else result.as_subclass(type(batch))

    def inspect(self, batch: Tensor, labels: Tensor, **inputs: Any) -> Hints:
        """What a call would see and choose, if `p` selected every image. It changes no state."""
        return self._call(batch, labels, inputs, self.generator.clone_state(), "inspect")[0]

    def preview(self, batch: Tensor, labels: Tensor, **inputs: Any) -> tuple[Hints, Tensor]:
        """As `inspect`, and also the batch that the call would return."""
        return self._call(batch, labels, inputs, self.generator.clone_state(), "preview")

    def as_transform(
        self, labels_getter: LabelsGetter = "default", *, inputs_getter: InputsGetter | None = None, **inputs: Any
    ) -> HintTransform:
        """A torchvision v2 transform that returns the structure it is given, labels included, as `v2.MixUp` does.

        The images are the one 4-D tensor in the structure. The labels are its second item, or stand under a key with
        "label" in it, unless `labels_getter(structure)` finds them. Further inputs for the model can be given here,
        in each call, or by `inputs_getter(structure)`, which returns a dict.
        """
        return HintTransform(self, labels_getter, inputs_getter, inputs)

    @torch.compiler.disable
    def _call(
        self, batch: Tensor, labels: Tensor, kwargs: dict[str, Any], generator: torch.Generator, mode: Mode
    ) -> tuple[Any, Tensor]:
        self._check_thread()
        validation.check_shapes(batch, labels)
        self._models.refresh(batch.device, rescan=not self._graphs.validate())
        if mode == "train":
            self._models.check_is_training()
        generator = distributed.fork_generator(generator) if self._has_private_generator else generator
        dtype = get_autocast_dtype(batch.device)
        return run_frozen((), batch.device, lambda: self._run_parts(batch, labels, kwargs, generator, mode, dtype))

    def _run_parts(
        self,
        batch: Tensor,
        labels: Tensor,
        kwargs: dict[str, Any],
        generator: torch.Generator,
        mode: Mode,
        autocast_dtype: torch.dtype | None,
    ) -> tuple[Hints | None, Tensor]:
        options, device, p = self._options, batch.device, self._options.p if mode == "train" else 1
        model_inputs = validation.convert_inputs(batch, kwargs)
        images, kwargs = model_inputs.images, model_inputs.kwargs

        # Plan
        self._normalisation = self._normalisation or self._find_normalisation(options)
        if not self._has_checked_values and len(images):
            pixels.check_values(images, self._normalisation)
        plan = build_plan(self._models, model_inputs, options, p, autocast_dtype)
        inputs = self._collect_inputs(plan, images, labels, reads_confusion=options.uses_confusion or mode != "train")

        # Sample
        draws = sample_draws(plan, images.shape, p, generator)
        shares_confusion, ranks = mode == "train" and options.uses_confusion and options.sync_ranks, None
        if (shares_confusion or plan.models.are_sharded) and distributed.count_ranks() > 1:
            ranks = distributed.RankShapes.exchange(plan.row_count, plan.chunk_count, inputs.labels.ndim == 2)
            if plan.models.are_sharded:  # each pass is a collective, so all ranks must make as many
                plan = dataclasses.replace(plan, chunk_count=ranks.max_chunk_count)
        if mode == "train" and not any(ranks.row_counts if ranks else draws.is_selected.tolist()):
            return None, images.clone()
        draws = Draws._make(None if draw is None else to_device(draw, device) for draw in draws)

        # Compute
        gather_ranks = ranks.gather_update if ranks and shares_confusion else None
        core = functools.partial(
            compute, plan, gather_ranks=gather_ranks, with_hints=mode != "train", with_images=mode != "inspect"
        )
        if mode != "train" or not self._may_replay:
            outputs = run_frozen(self._models.handles, device, lambda: core(inputs, draws, kwargs))
        else:
            outputs = self._run_graph(core, plan, inputs, draws, kwargs, communicates=ranks is not None)

        # Update
        if mode == "train":
            self._state.update(outputs, options.momentum, plan.models.fingerprint)
        return outputs.hints, outputs.images

    def _collect_inputs(self, plan: ExecutionPlan, images: Tensor, labels: Tensor, reads_confusion: bool) -> CoreInputs:
        """Validate the labels and the state against the plan, and gather the tensors that `compute` takes."""
        options, confusion, device = self._options, self._state.confusion, images.device
        confusion.check_classes(plan.num_classes, options.uses_confusion)
        plan.models.check_pretrained(self._state.fingerprint)
        allow_sync = not self._has_checked_values
        labels, is_known = validation.convert_labels(
            labels, plan.models.num_logits, options.multilabel, device, allow_sync
        )
        if allow_sync and len(images):
            self._has_checked_values = True
        if self._scalars.device != device:
            self._scalars = to_device(self._scalars, device)
        limits = self._normalisation.get_limits(images, options.effective_eps) if self._normalisation else None
        classes = select_classes(labels) if reads_confusion else None
        columns = None if classes is None else confusion.get_columns(classes, plan.num_classes)
        return CoreInputs(images, labels, is_known, self._scalars, limits, classes, columns)

    def _run_graph(
        self,
        core: Callable[..., CoreOutputs],
        plan: ExecutionPlan,
        inputs: CoreInputs,
        draws: Draws,
        kwargs: dict[str, Any],
        communicates: bool,
    ) -> CoreOutputs:
        """Run `core` through the graph cache, which takes and returns flat sequences."""
        handles, device, draws_end = self._models.handles, inputs.images.device, len(inputs) + len(draws)

        def run_core(*values: Any) -> Sequence[Tensor]:
            arguments = CoreInputs(*values[: len(inputs)]), Draws(*values[len(inputs) : draws_end])
            named = dict(zip(kwargs, values[draws_end:], strict=True))
            return run_frozen(handles, device, lambda: core(*arguments, named))[:-1]

        obstacle = None
        if communicates or plan.models.are_sharded:
            obstacle = "the call communicates between ranks"
        elif plan.options.patch_transform is not None:
            obstacle = "patch_transform may draw random numbers on the host"
        outputs = self._graphs.run(
            run_core,
            (*inputs, *draws, *kwargs.values()),
            key=(plan.models, plan.options.graph_key, plan.patch_count, plan.chunk_count, plan.low_precision_dtype),
            watched=(self._models.forward, *(handle.model for handle in handles)),
            obstacle=obstacle,
            strict=plan.options.cuda_graph is True,
        )
        return CoreOutputs(*outputs)  # type: ignore[arg-type]

    def _check_thread(self) -> None:
        if get_worker_info() is not None:
            raise RuntimeError(
                "HintAugment was called in a DataLoader worker, where the model is a stale copy. "
                "Call it in the training loop, on the batch that the loader returns."
            )
        if threading.get_ident() not in (self._thread_id, threading.main_thread().ident):
            raise RuntimeError(
                f"HintAugment was called in the thread '{threading.current_thread().name}', which did not build it. A "
                "call runs the model, so it cannot overlap with training. Build and call it in the thread that trains."
            )

    @property
    def options(self) -> Options:
        """All options that are in force, read-only."""
        return self._options

    def __getattr__(self, name: str) -> Any:
        return getattr(self._options, name) if name in OPTION_NAMES else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTION_NAMES:
            return self._set_options(dataclasses.replace(self._options, **{name: value}))
        # A subclass may have attributes of its own.
        if type(self) is HintAugment and not (name.startswith("_") or name == "generator" or hasattr(self, name)):
            config.check_names([name], AttributeError)
        super().__setattr__(name, value)

    def _set_options(self, options: Options) -> None:
        options.check_effective(self._preset, has_reference=self._models.reference is not None)
        # `mean` and `std` are assigned one after the other, so an incomplete pair is checked on the next call.
        is_incomplete = (options.mean is None) != (options.std is None)
        self._normalisation = None if is_incomplete else self._find_normalisation(options)
        momentum = 1.0 if options.momentum is None else options.momentum
        scalars = [options.effective_eps, options.margin_share, options.threshold, momentum]
        self._options, self._scalars = options, torch.tensor(scalars, dtype=torch.float32, device="cpu")

    def _find_normalisation(self, options: Options, *, for_display: bool = False) -> pixels.Normalisation | None:
        if not (options.needs_statistics or for_display):
            return None
        mean = self._models.get_data_config("mean") if options.mean is None else options.mean
        std = self._models.get_data_config("std") if options.std is None else options.std
        if mean is not None and std is not None:
            return pixels.Normalisation(mean, std)
        if options.needs_statistics:
            raise ValueError(
                "mean and std are required with these options, since the model has no timm data config. Pass those "
                "that the batch is normalised with, or mean=0 and std=1 for pixels from 0 to 1."
            )
        return None

    def to_pixels(self, batch: Tensor) -> Tensor:
        """Undo a batch's normalisation, for display. If that is unknown, its range is scaled to 0 to 1."""
        normalisation, batch = self._find_normalisation(self._options, for_display=True), detach_tensor(batch)
        return pixels.to_pixels(
            batch, (normalisation.get_limits if normalisation else pixels.estimate_limits)(batch, 0)
        )

    def extra_repr(self) -> str:
        values = {name: getattr(self._options, name) for name in OPTION_NAMES}
        if (normalisation := self._normalisation) is not None:
            values |= {"mean": tuple(normalisation.mean.tolist()), "std": tuple(normalisation.std.tolist())}
        return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)

    @property
    def graph_status(self) -> str:
        """How the last call ran: "replay", or "eager: " followed by the reason."""
        return self._graphs.status if self._may_replay else f"eager: cuda_graph is {self._options.cuda_graph}"

    @property
    def _may_replay(self) -> bool:
        return graphs.REPLAY_BY_DEFAULT if self._options.cuda_graph is None else self._options.cuda_graph

    @property
    def confusion(self) -> Tensor:
        """Eq. 5's (classes, classes) matrix, where a column is a true class. Empty before the first call."""
        return self._state.confusion.get_matrix()

    @property
    def stats(self) -> Stats:
        """The running statistics since `reset_stats`. Reading them does not synchronise with the device."""
        return self._state.compute_stats()

    def reset_stats(self) -> None:
        """Restart the running statistics, for example at each epoch."""
        self._state.sums = create_sums()

    def reset(self) -> None:
        """Clear the confusion, the running statistics, the reference's fingerprint and all CUDA graphs."""
        self._state, self._graphs = State(), graphs.GraphCache()

    # The state is not held in buffers: DDP would broadcast them in every step, and `half()` would round them.
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        num_logits = self._options.num_classes or guess_num_logits(self._models.tuned.model)
        tensors = self._state.to_tensors(self.generator, count_classes(num_logits, self._options))
        destination.update({prefix + key: value for key, value in tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        saved = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if prefix and not saved:  # the parent's checkpoint predates the augmenter
            return
        if (version := int(saved.get("version", VERSION))) not in KEYS:
            error_msgs.append(f"The state has format {version}; this release reads up to {VERSION}. Please upgrade.")
            return
        unexpected_keys += [prefix + key for key in saved if key not in KEYS[VERSION]]
        if missing := [prefix + key for key in KEYS[version] if key not in saved]:
            missing_keys += missing
            return
        try:
            with torch.inference_mode(False):
                state = State.from_tensors(saved, self._state.confusion.num_classes)
        except ValueError as error:
            error_msgs.append(str(error))
            return
        self.generator.set_state(saved["generator"].cpu())
        self._state = state

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process can receive neither a generator nor a temporary tensor, whose shared memory is freed.
        return vars(self) | {"generator": self.generator.get_state().tolist(), "_compiled_call_impl": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        generator = torch.Generator().set_state(torch.tensor(state["generator"], dtype=torch.uint8, device="cpu"))
        vars(self).update(state, generator=generator, _thread_id=threading.get_ident())


_DEFAULTS = Options(**{name: signature(HintAugment).parameters[name].default for name in OPTION_NAMES})
