"""Types for command-line options."""

import math
from argparse import ArgumentTypeError


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def parse_positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"must be a positive finite number, got {text!r}")
    return float(text)
