"""The result of a check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    name: str
    """What is wrong if it fires."""
    fired: bool
    evidence: str
