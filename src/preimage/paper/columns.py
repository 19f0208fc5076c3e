"""The models in the columns of the paper's tables."""

from dataclasses import dataclass

from torch import nn

from preimage import zoo
from preimage.models.catalogue import BUNDLED
from preimage.models.loader import load

GAN, PUBLISHED, DEFENSE_GAN = "gan", "gan-published", "defense-gan"
FGSM_STRONG, FGSM_WEAK, PGD_TRAINED = "fgsm-0.3", "fgsm-0.15", "pgd-trained"
ATLAS_L2, ATLAS_LINF = "atlas-l2", "atlas-linf"
ATLASES = (ATLAS_L2, ATLAS_LINF)
INVERTING = (GAN, PUBLISHED, *ATLASES)


@dataclass(frozen=True)
class Column:
    title: str
    forward: float
    """Rough milliseconds an image on two cores. They only set how many images a cell gets."""
    gradient: float
    audit: float = 0


COLUMNS = {
    GAN: Column("GAN", 0.5, 0.6, 500),
    PUBLISHED: Column("GAN, published solver", 210, 210),
    DEFENSE_GAN: Column("Defense-GAN", 7, 7, 2000),
    FGSM_STRONG: Column("FGSM training, 0.3", 0.02, 0.07, 15),
    FGSM_WEAK: Column("FGSM training, 0.15", 0.02, 0.07),
    PGD_TRAINED: Column("PGD training", 0.02, 0.07, 50),
    ATLAS_L2: Column("Atlas, L2", 0.01, 0.04, 20),
    ATLAS_LINF: Column("Atlas, L∞", 0.01, 0.04, 20),
}


def build(data: str, column: str) -> nn.Module:
    """The column's model for `mnist` or `fashion-mnist`, from bundled weights."""
    if column in (GAN, PUBLISHED):
        return load(f"{data}-gan", solver="fast" if column == GAN else "paper")
    if (data, column) == ("fashion-mnist", ATLAS_LINF):
        # The paper inverts in pixels, and the model of that name has an encoder.
        return load(BUNDLED / "paper" / "fashion-mnist-linf.safetensors")
    if column in ATLASES:
        return load(data if column == ATLAS_L2 else f"{data}-linf")
    if column == DEFENSE_GAN:
        return zoo.load("defense-gan", data)
    if column == PGD_TRAINED:
        # For the same threat as the L∞ atlas.
        settings = {} if data == "mnist" else {"epsilon": 0.1, "epochs": 6}
        return zoo.load("adversarial-training", data, **settings)
    epsilon = 0.3 if column == FGSM_STRONG else 0.15
    return zoo.load("adversarial-training", data, attack="fgsm", epsilon=epsilon)
