"""Validation of the `class_names` argument."""

from collections.abc import Mapping, Sequence

# A sequence in class order, or a mapping by index such as transformers' `id2label`.
ClassNames = Sequence[str] | Mapping[int, str] | Mapping[str, str] | None


def resolve_class_names(class_names: ClassNames, num_classes: int) -> list[str]:
    """Return the name of each class index. If `class_names` is None, the indices are the names."""
    if class_names is not None and len(class_names) != num_classes:
        raise ValueError(f"class_names must have {num_classes} class names, got {len(class_names)}.")
    if isinstance(class_names, Mapping):
        names_by_index = {str(index): name for index, name in class_names.items()}  # JSON keys are strings
        if set(names_by_index) != set(map(str, range(num_classes))):
            raise ValueError(f"class_names must be keyed by index, from 0 to {num_classes - 1}, as id2label is.")
        class_names = [names_by_index[str(index)] for index in range(num_classes)]
    return [str(name) for name in (range(num_classes) if class_names is None else class_names)]
