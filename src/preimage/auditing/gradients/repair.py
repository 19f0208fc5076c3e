"""Automatic repair: walk back from the scores to the image, and mend each link that misleads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from preimage.auditing.gradients import surrogates
from preimage.auditing.gradients.fidelity import Probe, Trace, cosine
from preimage.auditing.gradients.findings import RANDOM_RANK, Finding, blame
from preimage.auditing.gradients.operations import Event
from preimage.auditing.gradients.tracer import END, START, Bridge, Place, Repairs
from preimage.targets.calls import scores_of
from preimage.targets.model_state import same_draws
from preimage.threats import Threat

_FAITHFUL = 0.6
_WORTH_FITTING = 0.3
_MOST_MENDS = 12
# A purifier removes the probe's noise, so its changes say little; that its images match says more.
_LIKENESS_CREDIT = 0.7


@dataclass(frozen=True)
class _Mend:
    quality: float
    repairs: Repairs
    source: Place
    end: Place
    remedy: str
    is_fitted: bool = False


def is_probability(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-2).all())


class Repairer:
    """Finds `repairs` and `findings` for the model behind `probe`."""

    def __init__(self, probe: Probe, x: Tensor, threat: Threat, examples: int) -> None:
        self.probe, self.x, self.threat, self.examples = probe, x, threat, examples
        self.findings: list[Finding] = []
        self.random_events: list[Event] = []
        self.repairs: Repairs | None = None
        """None if the model cannot run with taps."""
        self.shortcut: Repairs | None = None
        """The identity from the image to the last fault, where that differs from `repairs`.

        Link by link, the walk can lose its way in the loop of a purifier.
        """
        with same_draws():
            self.expected = scores_of(probe.call, (probe.first + probe.second) / 2)
        self.inner: tuple[Place, Finding] | None = None
        """Scores inside the model that give its labels, but are not the scores that it shows."""
        self.is_guessing = False
        """Whether a link has no remedy, or only a fitted one."""
        self.silenced: Finding | None = None
        """Set where a submodule ran without gradients, which may or may not matter."""
        for depth in (100, 2, 1, 0):
            if trace := self._try(Repairs(depth=depth)):
                self.repairs = self._walk(trace)
                break

    def _try(self, repairs: Repairs) -> Trace | None:
        """A trace with `repairs`, unless they break the model or change what it computes."""
        try:
            trace = Trace(self.probe, repairs)
        except Exception:  # Code that never expected a graph can fail in any way.
            return None
        if _is_close(trace.value(END), self.expected):
            return trace
        with same_draws():
            again = scores_of(self.probe.call, (self.probe.first + self.probe.second) / 2)
        # A model that draws from a generator of its own never repeats, with or without taps.
        return None if _is_close(again, self.expected) else trace

    def _walk(self, trace: Trace) -> Repairs:
        events = [event for group in trace.run.events.values() for event in group]
        self.random_events = [event for event in events if event.rank == RANDOM_RANK]
        repairs = replace(trace.run.repairs, scores=self._find_scores(trace))
        self.inner = self._find_inner(trace) if repairs.scores == END else None
        end, trusted, mends = repairs.scores, [], 0
        while end != START and end in trace.changes and mends < _MOST_MENDS:
            trusted.append(end)
            fidelities = trace.fidelities(end)
            if not fidelities:
                break
            if faithful := [place for place, value in fidelities.items() if value >= _FAITHFUL]:
                trusted += faithful
                end = faithful[0]
                continue
            best = max(fidelities, key=lambda place: _number(fidelities[place]))
            now = _number(fidelities[best])
            mend = self._best_mend(trace, repairs, end, trusted, now)
            mended = mend and self._try(mend.repairs)
            if not (mend and mended):
                if now < 0.05:
                    self._note(trace, fidelities, trace.before(end)[-1], end, "none was found")
                    self.is_guessing = True
                end = best if now > 0.1 else trace.before(end)[-1]
                continue
            self._note(trace, fidelities, mend.source, mend.end, mend.remedy)
            self.is_guessing |= mend.is_fitted
            if not mends and (direct := _identity(trace, repairs, START, mend.end)):
                self.shortcut = direct.repairs
            trace, repairs, end, trusted, mends = mended, mend.repairs, mend.source, [], mends + 1
        self.shortcut = self.shortcut if mends > 1 else None
        if trace.run.silenced and (path := trace.run.silenced[0]) is not None:
            cause = f"no_grad or inference_mode around {path}"
            self.silenced = Finding("missing", path, cause, "gradients switched back on")
        return repairs

    def _find_scores(self, trace: Trace) -> Place:
        """The output, or where that is saturated, the last scores inside that decide the same."""

        def is_saturated(place: Place) -> bool:
            is_still = (trace.changes[place] == 0).float().mean() > 0.25
            return bool(is_still) or is_probability(trace.value(place))

        if END not in trace.changes or not is_saturated(END):
            return END
        decisions = trace.value(END).argmax(1)
        for place in reversed(trace.before(END)):
            scores = trace.value(place)
            if scores.shape != trace.value(END).shape or is_saturated(place):
                continue
            # Rounded scores tie, and a tie may fall either way.
            chosen = trace.value(END).gather(1, scores.argmax(1, keepdim=True))[:, 0]
            if (
                chosen == trace.value(END).gather(1, decisions[:, None])[:, 0]
            ).float().mean() >= 0.9:
                module, cause = self._blame(trace, place, END)
                self.findings.append(Finding("saturated", module, cause, f"scores read at {place}"))
                return place
        return END

    def _find_inner(self, trace: Trace) -> tuple[Place, Finding] | None:
        shown = trace.value(END)
        for place in (
            trace.before(END) if END in trace.changes and not is_probability(shown) else ()
        ):
            scores = trace.value(place)
            if scores.shape == shown.shape and (scores.argmax(1) == shown.argmax(1)).all():
                if cosine(*(s - s.mean(1, keepdim=True) for s in (scores, shown))) > 0.999:
                    return None
                cause = self._blame(trace, place, END)
                return place, Finding("deceptive", *cause, f"scores read at {place}")
        return None

    def _best_mend(
        self, trace: Trace, repairs: Repairs, end: Place, trusted: list[Place], now: float
    ) -> _Mend | None:
        best = None
        needed = max(1.3 * now, now + 0.15)
        for mend in self._mends(trace, repairs, end, trusted, now):
            if mend.quality > needed:
                best, needed = mend, mend.quality + 0.05
            if best and best.quality >= _FAITHFUL:
                break
        return best

    def _mends(
        self, trace: Trace, repairs: Repairs, end: Place, trusted: list[Place], now: float
    ) -> Iterator[_Mend]:
        """Candidates, the simplest first."""
        sources = trace.before(end)
        ends = sorted(set(trusted), key=trace.places.index)
        ends = ends[:3] + [p for p in ends[3:] if trace.value(p).shape == trace.value(START).shape]
        identities = [
            mend
            for place in ends
            for source in sources
            if (mend := _identity(trace, repairs, source, place))
        ]
        if identities:
            top = max(mend.quality for mend in identities)
            yield next(mend for mend in identities if mend.quality >= 0.97 * top)

        order = trace.run.order
        for first in dict.fromkeys([sources[-1], START]):
            segments = order[order.index(first) : order.index(end)]
            candidate = replace(repairs, rewired=repairs.rewired.union(segments))
            if (tried := self._try(candidate)) and end in tried.changes:
                fidelities = tried.fidelities(end)
                source = max(fidelities, key=lambda p: _number(fidelities[p]), default=START)
                quality = _number(fidelities.get(source, 0))
                yield _Mend(quality, candidate, source, end, "the gradient passed straight through")

        for source in dict.fromkeys([sources[-1], START]) if now < _WORTH_FITTING else ():
            places, count = (source, end), self.examples
            try:
                pairs = surrogates.examples(self.probe, repairs, places, self.x, self.threat, count)
            except KeyError:  # The model does not pass these places for every image.
                continue
            for surrogate in surrogates.fitted(*pairs):
                middle, change = trace.value(source), trace.changes[source] / 2
                with torch.no_grad():
                    predicted = surrogate(middle + change) - surrogate(middle - change)
                yield _bridge(
                    trace, repairs, source, end, surrogate, cosine(predicted, trace.changes[end])
                )

    def _blame(self, trace: Trace, source: Place, end: Place) -> tuple[str, str]:
        order = trace.run.order
        between = order[order.index(source) : order.index(end)]
        events = [e for place in between for e in trace.run.events[place] if e.rank != RANDOM_RANK]
        inside = [p.module for p in (*reversed(between), end) if p.module and p.side == "input"]
        module = end.module if end.side == "output" else next(iter(inside), end.module)
        return blame(events, module, f"the code between {source} and {end}")

    def _note(
        self, trace: Trace, fidelities: dict[Place, float], source: Place, end: Place, remedy: str
    ) -> None:
        fidelity = fidelities.get(source, 0)
        fault = "not finite" if math.isnan(fidelity) else "misleading" if fidelity else "missing"
        self.findings.append(Finding(fault, *self._blame(trace, source, end), remedy))


def _number(fidelity: float) -> float:
    return 0 if math.isnan(fidelity) else max(fidelity, 0)


def _is_close(scores: Tensor, expected: Tensor) -> bool:
    spread = float(expected.nan_to_num(0, 0, 0).std())
    is_near = torch.isclose(scores, expected.to(scores), 1e-3, 0.02 * spread, equal_nan=True)
    return bool(is_near.float().mean() >= 0.9)


def _identity(trace: Trace, repairs: Repairs, source: Place, end: Place) -> _Mend | None:
    before, after = trace.value(source), trace.value(end)
    if before.numel() != after.numel():
        return None
    moves = cosine(trace.changes[source], trace.changes[end])
    likeness = _LIKENESS_CREDIT * cosine(before - before.mean(), after - after.mean())
    quality = max(moves, likeness, key=abs)
    gain = math.copysign(float((after.std() / before.std()).nan_to_num(1, 1)), quality)
    return _bridge(
        trace, repairs, source, end, surrogates.Identity(gain, after.shape[1:]), abs(quality)
    )


def _bridge(
    trace: Trace,
    repairs: Repairs,
    source: Place,
    end: Place,
    surrogate: torch.nn.Module,
    quality: float,
) -> _Mend:
    shapes = trace.value(source).shape[1:], trace.value(end).shape[1:]
    bridged = replace(repairs, bridges={**repairs.bridges, end: Bridge(source, surrogate, *shapes)})
    return _Mend(
        quality,
        bridged,
        source,
        end,
        f"BPDA with {surrogate.description}",
        not isinstance(surrogate, surrogates.Identity),
    )
