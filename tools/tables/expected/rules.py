"""Finds when a model has each tensor, by forcing each decision of its constructor the other way."""

import re
from collections import deque

from tools.tables.expected.tracing import trace

MOST_BUILDS = 500  # after these, ways that are still untried get no rules


def _facts(found):
    """That a tensor exists, and that it has a shape, are apart, since the shape depends on more."""
    tensors = (found.tensors or {}).items()
    return {(name, counts, each) for name, (counts, shape) in tensors for each in (None, shape)}


def _within(name, scopes):
    return name.startswith(tuple(scopes))


class Explorer:
    def __init__(self, model_class, config):
        self.model_class, self.config = model_class, config
        self.traces, self.rules, self.queue = {}, {}, deque([{}])
        self.sparse = set()  # lists that skip some turns of their loop, so that a member's number is not the turn's

    def trace(self, forced):
        key = frozenset(forced.items())
        if key not in self.traces:
            found = trace(self.model_class, self.config, forced)
            found.run.askers, found.run.sizes, found.model = {}, {}, None if forced else found.model
            self.traces[key] = found, _facts(found)
        return self.traces[key]

    def explore(self):
        """For each fact, the sets of conditions under which it holds."""
        while self.queue and len(self.traces) < MOST_BUILDS:
            self._explain(self.queue.popleft())
        return {fact: ways for fact, ways in self.rules.items() if not _within(fact[0], self.sparse)}

    def _explain(self, forced):
        found, facts = self.trace(forced)
        decisions = found.run.decisions
        fresh = [
            fact for fact in facts if not any(when.items() <= decisions.items() for when in self.rules.get(fact, ()))
        ]
        needs = {fact: {} for fact in fresh}
        for condition, value in decisions.items():
            near = {fact for fact in fresh if _within(fact[0], found.scopes[condition])}
            if near or not forced:
                for fact in self._lost(found, forced, condition, set(fresh), near, depth=2):
                    needs[fact][condition] = value
        for fact, when in needs.items():
            self.rules.setdefault(fact, []).append(when)

    def _lost(self, before, forced, condition, facts, near, depth):
        """Which facts may fail if this decision goes the other way. `near` are those in the modules that took it."""
        if condition in before.run.pins:
            return near
        forced = forced | {condition: not before.run.decisions[condition]}
        after, kept = self.trace(forced)
        if after.tensors is None:
            is_nonsense = (after.refused and "'" not in condition) or (forced[condition] and condition.endswith("None"))
            lost = set() if is_nonsense else set(near)
        else:
            lost = facts - kept
            if not kept <= _facts(before):
                self.queue.append(forced)
            if re.search(r"\b[ijk]\b", condition):
                lists = {name[: name.rindex("}") + 1] for name, counts, _ in lost if counts}
                self.sparse |= {each for each in lists if not any(name.startswith(each) for name in after.tensors)}
        # Decisions that only this way reaches, as the second of `a or b`.
        further = sorted({site[0] for site in after.run.sites - before.run.sites} - forced.keys())
        for other in further if depth else ():
            if after.tensors is None:
                self._lost(after, forced, other, set(), set(), 0)  # to queue the `elif` before an `else: raise`
            elif inside := {fact for fact in facts - lost if _within(fact[0], after.scopes[other])}:
                more = self._lost(after, forced, other, facts - lost, inside, depth - 1)
                lost |= more
                self.queue += [forced] * bool(more)
        return lost
