"""One class and one file for each kind of threat. Importing it here registers its name."""

from preimage.threats.base import Threat as Threat
from preimage.threats.base import per_image as per_image
from preimage.threats.l2 import L2 as L2
from preimage.threats.linf import Linf as Linf
