"""`HintedDataset`: image decoding, features, labelling and review."""
