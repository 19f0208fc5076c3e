"""One class and one file for each kind of threat. Importing it here registers its name."""

from preimage.threats.base import Threat as Threat
from preimage.threats.base import per_image as per_image
from preimage.threats.l0 import L0 as L0
from preimage.threats.l1 import L1 as L1
from preimage.threats.l2 import L2 as L2
from preimage.threats.linf import Linf as Linf
from preimage.threats.patch import Patch as Patch
from preimage.threats.rotate import Rotate as Rotate
from preimage.threats.rotate_shift import RotateShift as RotateShift
from preimage.threats.selective import Selective as Selective
from preimage.threats.shift import Shift as Shift
from preimage.threats.spatial import Spatial as Spatial
