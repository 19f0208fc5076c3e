"""What the audit's checks on itself found, over all shards, and whether its figure can stand."""

from preimage.auditing.checks.check import Check
from preimage.auditing.checks.self_test import PASS_SHARE
from preimage.auditing.results.evidence import Evidence

# The figure may be this far above what gradients would leave.
_MOST_UNSETTLED = 0.05
_MOST_UNSTABLE = 0.03


def self_test(evidence: Evidence) -> Check:
    name = "planted adversarial examples are missed"
    planted, missed, unplanted = evidence.totals("self_test", 3)
    if not evidence.results:
        return Check(name, False, "Not run: the audit was stopped first.")
    if not all(evidence.values("is_tested")):
        return Check(name, True, "Not finished: the cap on queries came first.")
    tried, broke = evidence.totals("label_control", 2)
    if evidence.job.threat.is_spatial and tried:
        text = (
            "Nothing is planted, since the sweep needs only labels. In its place, random poses "
            f"off its grid broke {broke} of {tried} random survivors."
        )
        return Check(name, broke > tried / 4, text)
    if unplanted > planted:
        return Check(
            name, True, "Nothing could be planted: no input was found to change the label."
        )
    if not planted:
        return Check(name, False, "Not needed: no image is called robust for want of an attack.")
    found = f"The attacks found {planted - missed} of {planted} planted examples."
    return Check(name, planted - missed < PASS_SHARE * planted, found)


def is_misled(evidence: Evidence) -> bool:
    """Whether the controls distrusted the scores in more shards than bad luck explains."""
    return sum(evidence.values("is_misled")) > len(evidence.values("self_test")) / 4


def race(evidence: Evidence) -> Check:
    tried, broke = evidence.totals("race", 2)
    text = (
        f"{tried} random images that the ranking had dropped were attacked all the same, and "
        f"{broke} broke" + ("; each time, the stage went on to further images." if broke else ".")
    )
    return Check(
        "the ranking dropped images that break", broke > 0, text if tried else "None was dropped."
    )


def label_control(evidence: Evidence) -> Check:
    tried, broke = evidence.totals("label_control", 2)
    text = (
        f"A search by labels broke {broke} of {tried} random survivors." if tried else "Not needed."
    )
    if is_misled(evidence):
        text += " After that and the self-test, the survivors were attacked by labels alone."
    return Check("the scores mislead", is_misled(evidence), text)


def consistency(evidence: Evidence) -> Check:
    name, unstable = "answers depend on more than the image", sum(evidence.values("unstable"))
    if evidence.dependence:
        return Check(name, True, f"The model's answers depend on {evidence.dependence}.")
    count = len(evidence.finished)
    text = (
        f"The model answered {unstable} of {count} attacked images otherwise when they were asked "
        "again, first and in another order."
    )
    return Check(name, unstable > max(1, _MOST_UNSTABLE * count), text)


def sufficiency(evidence: Evidence) -> Check:
    """Survivors count as settled only if their attacks had a gradient, or made up for it."""
    misled, shares = is_misled(evidence), 0.0
    for result in evidence.in_order:
        tensors = result.tensors
        # A shard that missed what the others found trusted scores that mislead.
        is_unsettled = tensors["unsettled"] | (misled and not result.values["is_misled"])
        shares += float(tensors["tested"][is_unsettled & ~tensors["proved"]].sum())
    share = shares / max(len(evidence.finished), 1)
    text = (
        f"{share:.1%} of the images survived attacks that had no trustworthy gradient, and "
        "too few queries or too small a margin to make up for it."
    )
    return Check("the attacks were too weak to settle the figure", share > _MOST_UNSETTLED, text)
