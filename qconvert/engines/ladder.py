"""From an architecture's runs to a verdict, by the same steps for every engine.

1. If a run like this checkpoint failed, it does not load.
2. If the runs do not show that it loads, that is unknown.
3. Otherwise it loads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qconvert.engines.conformance import History, Signature
from qconvert.engines.interface import NOT_RUN, Verdict

UNQUANTIZED = "It is not quantized, so it loads if the original does."


@dataclass(frozen=True)
class Ladder:
    """The steps, with one engine's words."""

    engine: str
    evidence: str  # such as "ran with transformers 5.27"
    advice: str  # how the user can find out what is unknown, such as "use verify --run"

    def objection(
        self, history: History | None, signature: Signature, places: Sequence[str] | None = None
    ) -> Verdict | None:
        """Returns the verdict of the first two steps, or None if the runs show that such a checkpoint loads.

        Only the runs at `places` count. By default those are all where the unquantized model loads.
        """
        if history is None:
            return self.untried()
        places = places or history.places
        for run in history.failures_like(signature):
            if run.fails_in(places):
                reason = f"It fails on this architecture in this form{{where}} ({run.problem})."
                return self.fails_at(reason, run.fails_at, places)
        return None if history.supports(signature, places) else self.untried()

    def loads(self, reason: str) -> Verdict:
        """Returns the verdict that a run shows it to load."""
        return Verdict(self.engine, True, reason, self.evidence)

    def fails(self, reason: str) -> Verdict:
        """Returns the verdict that a run shows it to fail."""
        return Verdict(self.engine, False, reason, self.evidence)

    def fails_at(self, reason: str, failing: Sequence[str], places: Sequence[str]) -> Verdict:
        """Returns the verdict that it fails at some of these places. Unless that is all, they fill `{where}`."""
        loads_at = {place: place not in failing for place in places}
        if not any(loads_at.values()):
            return self.fails(reason.replace("{where}", ""))
        where = " on " + " and ".join(failing)
        return Verdict(self.engine, False, reason.replace("{where}", where), self.evidence, loads_at)

    def unknown(self, gap: str) -> Verdict:
        """Returns the verdict that no run tells. `gap` is a sentence without its full stop."""
        return Verdict(self.engine, None, f"{gap}; {self.advice}.", NOT_RUN)

    def untried(self) -> Verdict:
        return self.unknown("It has not been tried on this architecture in this form")
