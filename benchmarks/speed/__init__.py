"""The whole set of speed measurements."""
