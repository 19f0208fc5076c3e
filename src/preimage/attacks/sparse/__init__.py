"""Attacks for L1, L0 and patches, in which the choice of pixels is the hard part."""
