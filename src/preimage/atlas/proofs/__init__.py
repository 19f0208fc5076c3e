"""One prover for each kind of threat that an atlas has a proof for."""

from preimage.atlas.proofs.l2 import L2Prover
from preimage.atlas.proofs.linf import LinfProver
from preimage.atlas.proofs.prover import Prover
from preimage.threats import L2, Linf, Threat

PROVERS: dict[type[Threat], type[Prover]] = {
    L2: L2Prover,
    Linf: LinfProver,
}
