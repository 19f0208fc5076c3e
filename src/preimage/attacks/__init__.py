"""Attacks, each one function: `attack(model, x, y, threat, ...) -> candidates`, shaped like x.

An attack only proposes. `Referee` says which candidates count.
"""

from preimage.attacks import losses as losses
from preimage.attacks.approximations import bpda as bpda
from preimage.attacks.approximations import eot as eot
from preimage.attacks.gradient import bim as bim
from preimage.attacks.gradient import fgsm as fgsm
from preimage.attacks.gradient import pgd as pgd
from preimage.attacks.latent import joint as joint
from preimage.attacks.latent import latent_descent as latent_descent
from preimage.attacks.latent import reparameterised as reparameterised
from preimage.attacks.lbfgs import lbfgs as lbfgs
from preimage.attacks.least_distance import least_distance as least_distance
from preimage.attacks.libraries import apgd as apgd
from preimage.attacks.libraries import autoattack as autoattack
from preimage.attacks.libraries import carlini_wagner as carlini_wagner
from preimage.attacks.libraries import deepfool as deepfool
from preimage.attacks.libraries import fab as fab
from preimage.attacks.libraries import hop_skip_jump as hop_skip_jump
from preimage.attacks.random_search import random_sampling as random_sampling
from preimage.attacks.random_search import square as square
from preimage.attacks.referee import Referee as Referee
from preimage.attacks.sparse.patch import patch_sweep as patch_sweep
from preimage.attacks.spatial import spatial as spatial
from preimage.attacks.transfer import substitute as substitute
from preimage.attacks.transfer import train_substitute as train_substitute
