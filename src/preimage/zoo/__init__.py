"""Reference defences, one file each, to compare with and to test the audit against."""

from preimage.zoo.catalogue import defend, load, names

__all__ = ["defend", "load", "names"]
