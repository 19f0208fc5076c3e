"""`preimage train`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import preimage
from preimage.cli import options
from preimage.cli.output import percent, plain
from preimage.runtime.file_kinds import is_model, prepare_destination, remove_checkpoints
from preimage.runtime.files import check_replaceable, is_inside

Count = int | None
Number = float | None


def train(
    data: options.Data,
    output: Annotated[Path, Option("--output", "-o", help="The model file to write.")],
    encoder: Annotated[
        str | None,
        Option(help="pixels, orthogonal, interval or hf:NAME. Default: chosen from the data."),
    ] = None,
    generator: Annotated[str, Option(help="atlas (exact, with proofs) or gan.")] = "atlas",
    threat: options.Threat = None,
    size: options.Size = None,
    bits: options.Bits = None,
    digits: Annotated[
        bool, Option("--digits", help="Correct the ink and centre it, as for MNIST.")
    ] = False,
    epochs: Annotated[Number, Option(help="Passes over the data.")] = None,
    warp: Annotated[Number, Option(help="Strength of the random warps; 1 suits digits.")] = None,
    charts: Annotated[Count, Option(help="Atlas: charts in each class.")] = None,
    rank: Annotated[Count, Option(help="Atlas: latents of each chart.")] = None,
    dimensions: Annotated[Count, Option(help="Atlas: size of the shared basis.")] = None,
    curve: Annotated[str | None, Option(metavar="LOW:HIGH", help="Atlas: tone curve.")] = None,
    clean_weight: Annotated[
        Number, Option(help="Atlas: more gives up proved accuracy for clean accuracy.")
    ] = None,
    scale: Annotated[Number, Option(help="Multiplies the widths of our networks.")] = None,
    sigma: Annotated[Number, Option(help="Pretrained: deviation of the smoothing noise.")] = None,
    preset: Annotated[str, Option(help="GAN: default, or paper (needs a GPU).")] = "default",
    refine_epochs: Annotated[Number, Option(help="GAN: 0 keeps the plain WGAN-GP.")] = None,
    latent_size: Annotated[Count, Option(help="GAN: size of z.")] = None,
    width: Annotated[Count, Option(help="GAN: width of the dense layers.")] = None,
    split: options.Split = "train",
    limit: options.Limit = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
) -> None:
    """Train a classifier. Run again, a stopped training goes on from its checkpoint."""
    from preimage.models.encoder_choice import read_with_encoder
    from preimage.reports.pictures import is_sheet

    checkpoints = prepare_destination(output, data, is_model)
    sheet = output.with_name(f"{output.stem}.samples.png")
    if has_sheet := not is_inside(sheet, data):
        check_replaceable(sheet, is_sheet)
    settings: dict[str, Any] = {
        "epochs": epochs,
        "warp": warp,
        "charts": charts,
        "rank": rank,
        "dimensions": dimensions,
        "curve": options.parse_pair(curve, float, "--curve 0.35:0.65"),
        "clean_weight": clean_weight,
        "scale": scale,
        "sigma": sigma,
        "refine_epochs": refine_epochs,
        "latent_size": latent_size,
        "width": width,
    }
    parsed = None if threat is None else preimage.Threat.parse(threat)
    reading = {"size": options.parse_size(size), "digits": digits, "bits": bits, "limit": limit}
    images, choice = read_with_encoder(
        data, encoder, parsed, generator, settings, split=split, seed=seed, **reading
    )
    model = preimage.train(
        images,
        parsed,
        encoder=choice,
        generator=generator,
        seed=seed,
        preset=preset,
        checkpoints=checkpoints,
        device=device,
        **settings,
    )
    model.save(output)
    remove_checkpoints(checkpoints)
    if has_sheet:
        preimage.save_samples(model, sheet)
        print(plain(f"Wrote {output}, and a sheet of its samples to {sheet}"))
    else:
        print(plain(f"Wrote {output}, but no sheet of samples, which would lie among the data"))
    _print_held_out(model.record["held_out"])
    if not model.has_proofs and parsed:
        print(f"This model proves nothing, since {parsed} asks for no radius.")


def _print_held_out(figures: dict[str, Any] | None) -> None:
    if figures is None:
        print("There were too few images to hold any out, so the accuracy is unknown.")
        return
    line = f"On {figures['images']:,} held-out images: accuracy {percent(figures['accuracy'])}"
    if figures["certified_accuracy"] is not None:
        line += f", proved accuracy {percent(figures['certified_accuracy'])} at {figures['threat']}"
    if count := figures.get("certified_images"):
        line += f" (a quick estimate, on {count} of them, with confidence {figures['confidence']})"
    print(line)
