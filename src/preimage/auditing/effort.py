"""How hard an audit tries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    plain_steps: int = 40
    steps: int = 20
    """Of one short adaptive run."""
    rivals: int = 9
    """The classes that targeted runs aim at."""
    restarts: int = 4
    """Long runs on the images that came closest to breaking."""
    screening_queries: int = 300
    """Of the Square attack, on every survivor."""
    queries: int = 5000
    """Of the Square attack, on the closest survivors."""
    eot_draws: int = 8
    sample: int = 64
    """The images that the checks and the curve use."""
    examples: int = 4000
    """To fit a surrogate."""
    plants: int = 12
    plant_samples: int = 256


EFFORTS = {
    "quick": Effort(
        plain_steps=20,
        steps=20,
        rivals=2,
        restarts=0,
        screening_queries=30,
        queries=0,
        eot_draws=4,
        sample=12,
        examples=200,
        plants=4,
        plant_samples=32,
    ),
    "standard": Effort(),
    "thorough": Effort(steps=50, restarts=16, screening_queries=2000, queries=10_000, eot_draws=20),
}
