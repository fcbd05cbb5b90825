"""The few-shot study: paired runs that differ in their augmentation alone."""
