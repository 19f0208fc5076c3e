"""Measured cells as Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from preimage.auditing.results.statistics import wilson
from preimage.paper.columns import COLUMNS
from preimage.paper.figures import PLOTS, Measured
from preimage.paper.tables import TABLES, Row, Table

_INTRODUCTION = """# The paper, reproduced

The paper is *Adversarially Robust Classification by Conditional Generative Model Inversion*, by
Alirezaei and Tasdizen. This page was written by `{command}`.

- **The paper's ε is half of what it seems.** Its code holds pixels in [-1, 1], so its black-box
  ε = 0.3 is 0.15 on [0, 1]. That its white-box tables use the same scale is an inference. Our rows
  give both radii, on pixels in [0, 1].
- **Our GAN is not the paper's**, whose weights are not published. Ours is smaller, with dense
  layers and 16 latents, and was refined after its WGAN-GP training. The verdicts are about it,
  except where they name an atlas.
- **A cell** is accuracy in percent, its 95% interval, and the number of test images. Attacks give
  upper bounds; rows marked "Proved" are lower bounds; the two cross only where their images
  differ. Rows in italics are the paper's.
- **Black box:** 160 test images seed a substitute, which sees only the target's labels over 6
  rounds of Jacobian augmentation. Those images are never scored. An interval covers the choice of
  images only: another substitute can move a figure by several points, most of all at 0.3.
- **White box:** PGD takes 40 steps of 0.01, on the paper's hinge (equation 10) for the models that
  invert and on the cross-entropy for the rest. That hinge pulls towards every class at once, so
  "PGD on the margin", with large steps that shrink, is the better measure. Defense-GAN has no
  gradient, so FGSM and PGD do nothing to it; on the margin it is attacked through BPDA. The L∞
  atlas's tone curve misleads all of these plain attacks: trust only its audit and its proofs.
- **The published solver** (200 steps from 10 starts for each class) judges the attacked images of
  its column. Its substitutes and its PGD query the fast solver, on the same generator.
- **The audit** has standard effort, except on Defense-GAN, where it is quick.
- **The atlases** invert in pixels, as the paper does. So on Fashion-MNIST the L∞ atlas is not
  `fashion-mnist-linf`, which has an encoder and proves more at 0.1.
- **PGD training** is for the threat of the L∞ atlas: 0.3 on MNIST, and 0.1 on Fashion-MNIST. The
  paper does not say which adversarial training its white-box tables use; its figures stand in the
  FGSM column.
"""
OPENING = _INTRODUCTION.partition(" by")[0]
_CLAIMS = """## Which claims hold

A claim holds or fails only if the 95% interval of each difference says so. Otherwise it is
undecided at these sample sizes.
"""


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def with_interval(share: float, images: int) -> str:
    low, high = wilson(share, images)
    digits = int(images >= 1000)
    return f"{100 * share:.{1 + digits}f} ({100 * low:.{digits}f}–{100 * high:.{digits}f})"


def _cell(values: Mapping[str, Any] | None) -> str:
    if values is None:
        return ""
    text = f"{with_interval(values['accuracy'], values['images'])}, n={values['images']:,}"
    return text + (", inconclusive" if values.get("status") == "inconclusive" else "")


def _line(row: Row, table: Table, measured: Measured) -> list[str]:
    if row.published:
        figures = [f"*{row.published[c]:.2f}*" if c in row.published else "" for c in table.columns]
        return [f"*Paper: {row.label}*", row.threat and f"*{row.threat}*", *figures]
    ours = [_cell(measured.get(row.cells[c])) if c in row.cells else "" for c in table.columns]
    return [row.label, row.threat and f"`{row.threat}`", *ours]


def write_up(
    targets: Sequence[str], measured: Measured, claims: list[dict[str, Any]], command: str
) -> str:
    parts = [_INTRODUCTION.format(command=command)]
    if claims:
        parts += [_CLAIMS, markdown_table(["Claim", "Verdict"], [list(c.values()) for c in claims])]
    for name in targets:
        if table := TABLES.get(name):
            header = ["", "Threat", *(COLUMNS[column].title for column in table.columns)]
            lines = [_line(row, table, measured) for row in table.rows]
            parts += [
                f"## {table.title}\n",
                markdown_table(header, [v for v in lines if any(v[2:])]),
            ]
        else:
            plot = PLOTS[name]
            parts += [f"## {plot.title}\n", f"![{plot.title}]({name}.png)\n", plot.caption + "\n"]
    return "\n".join(parts)
