"""One prover for each kind of threat that an atlas has a proof for."""

from preimage.atlas.proofs.l0 import L0Prover
from preimage.atlas.proofs.l1 import L1Prover
from preimage.atlas.proofs.l2 import L2Prover
from preimage.atlas.proofs.linf import LinfProver
from preimage.atlas.proofs.patch import PatchProver
from preimage.atlas.proofs.prover import Prover
from preimage.threats import L0, L1, L2, Linf, Patch, Threat

PROVERS: dict[type[Threat], type[Prover]] = {
    L2: L2Prover,
    Linf: LinfProver,
    L1: L1Prover,
    L0: L0Prover,
    Patch: PatchProver,
}
