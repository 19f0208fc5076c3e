"""Attacks, each one function: `attack(model, x, y, threat, ...) -> candidates`, shaped like x.

An attack only proposes. `Referee` says which candidates count.
"""

from preimage.attacks import losses
from preimage.attacks.approximations import bpda, eot
from preimage.attacks.gradient import bim, fgsm, pgd
from preimage.attacks.latent import joint, latent_descent, reparameterised
from preimage.attacks.lbfgs import lbfgs
from preimage.attacks.libraries import apgd, carlini_wagner, deepfool, fab, hop_skip_jump, square
from preimage.attacks.random_search import random_sampling
from preimage.attacks.referee import Referee
from preimage.attacks.transfer import substitute, train_substitute

__all__ = [
    "Referee",
    "apgd",
    "bim",
    "bpda",
    "carlini_wagner",
    "deepfool",
    "eot",
    "fab",
    "fgsm",
    "hop_skip_jump",
    "joint",
    "latent_descent",
    "lbfgs",
    "losses",
    "pgd",
    "random_sampling",
    "reparameterised",
    "square",
    "substitute",
    "train_substitute",
]
