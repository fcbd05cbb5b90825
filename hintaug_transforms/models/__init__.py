"""Tracing and running the user's models. Nothing here depends on the augmenter's options."""
