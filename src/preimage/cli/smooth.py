"""`preimage smooth`."""

import json
from typing import Annotated

from typer import Argument, Option

import preimage
from preimage.cli import options
from preimage.cli.output import percent, print_table


def smooth(
    model: Annotated[str, Argument(help="Any model that `audit` takes.", show_default=False)],
    data: options.Data,
    sigma: Annotated[float, Option(help="Deviation of the noise, on pixels in [0, 1].")],
    threat: Annotated[
        str | None, Option(metavar="l2:RADIUS", help="What to prove. Default: a radius of sigma.")
    ] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    clip: Annotated[bool, Option("--clip", help="Bring noisy images back into [0, 1].")] = False,
    max_draws: Annotated[int, Option(help="The most noisy copies for one proof.")] = 2000,
    confidence: Annotated[float, Option(help="Of each image's proof.")] = 0.999,
    classes: options.Classes = None,
    size: options.Size = None,
    bits: options.Bits = None,
    split: options.Split = "test",
    limit: options.Limit = None,
    as_json: options.Json = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
) -> None:
    """Measure what randomised smoothing proves for your own network."""
    import torch

    from preimage.cli.audit_inputs import load_target, read_for
    from preimage.runtime.kernels import parse_device
    from preimage.runtime.progress import track
    from preimage.runtime.seeds import seeded

    target, where = load_target(model, data), parse_device(device)
    shift, scale = options.parse_numbers(mean), options.parse_numbers(std)
    smoothed = preimage.smooth(
        target, sigma, mean=shift, std=scale, clip=clip, max_draws=max_draws, confidence=confidence
    )
    parsed = preimage.Threat.parse(threat or f"l2:{sigma}")
    shape = options.parse_size(size)
    images = read_for(
        target, data, split=split, classes=classes, size=shape, bits=bits, limit=limit, seed=seed
    )
    # Bare labels do not show how many classes there are, and the data has now told.
    target.names = target.names or list(images.classes)
    asked, parts = target.queries, track(images.images.split(16), "smooth")
    with seeded(seed, "smooth"):
        found = [smoothed.to(where).certificate(x.to(where), parsed) for x in parts]
    is_right = torch.cat([part.labels for part in found]).cpu() == images.labels
    is_proved = torch.cat([part.proved for part in found]).cpu()
    accuracy, proved = (
        int(flags.sum()) / len(images) for flags in (is_right, is_right & is_proved)
    )
    draws = (target.queries - asked) / len(images)
    if as_json:
        figures = {"images": len(images), "accuracy": accuracy, "threat": str(parsed)}
        figures |= {"certified_accuracy": proved, "confidence": confidence}
        print(json.dumps(figures | {"sigma": sigma, "draws": draws}))
        return
    claim = f"{percent(proved)} at {parsed}, with confidence {confidence} for each image"
    rows = [("images", f"{len(images):,}"), ("accuracy", percent(accuracy))]
    print_table([*rows, ("proved accuracy", claim), ("draws for each image", f"{draws:,.0f}")])
    if proved < accuracy / 2 or accuracy < 2 / len(images.classes) < 1:
        print("A network must be trained with this noise first: see `preimage harden --sigma`.")
