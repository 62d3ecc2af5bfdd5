"""The conformance run: puts qconvert's outputs through the engines, and writes what the product says of them.

python -m tools.conformance VLLM_PYTHON SGLANG_PYTHON [--again] [SOURCE]...

Named sources are built again and tried. With none named, whatever has no result is tried, which after a change of an
engine's version is everything in that engine. Whatever is not tried again keeps its result.
"""

import argparse
import hashlib
import json
import shutil
import sys
import tempfile
import warnings
from collections import deque
from pathlib import Path

import transformers

from qconvert.engines import verdicts
from qconvert.errors import InputError
from tools.conformance import changes, makers, tables
from tools.conformance.cases import Subject, checking, fingerprint, measuring, options_of
from tools.conformance.clients import clients_for
from tools.conformance.headers import read_outlines, write_hollow, write_outlines
from tools.conformance.outlines import new_outlines, survey_classes
from tools.conformance.results import (
    COLUMNS,
    ENGINE_OF_COLUMN,
    LOADS,
    NOT_TRIED,
    PENDING,
    SERVING,
    SOURCE,
    Row,
    read_results,
    write_results,
)
from tools.conformance.roster import REFERENCES, class_of, is_split_on_one_gpu, is_tried_in, roster
from tools.conformance.sources import save_random, save_source
from tools.conformance.summary import REFUSED, judged, report

AHEAD = 4  # sources whose outputs wait for the engines


def digest_of(outline):
    return hashlib.sha256(json.dumps(outline, sort_keys=True).encode()).hexdigest()[:8]


class Run:
    def __init__(self, pythons, work, again, only):
        self.work = work
        self.only = set(only)
        self.clients = clients_for(pythons, work)
        versioned = [self.clients[0], self.clients[1], *(self._clients_of(engine)[0] for engine in SERVING)]
        self.versions = [client.version for client in versioned]
        stored_versions, rows = read_results()
        # A result stands for as long as the engine, and what it is shown, stay the same.
        pairs = zip(versioned, stored_versions, strict=True)
        changed = {client.engine for client, stored in pairs if client.version != stored}
        self.rows = {}
        for row in rows:
            stale = COLUMNS.keys() if again and self._is_chosen(row.source) else changed
            self.rows[row.source, row.case] = row.pending_for(stale)
        # Of several cases that give one output, the one with the most results speaks for all.
        by_results = sorted(self.rows.values(), key=lambda row: -row.outcomes.count(PENDING))
        self.known = {row.fingerprint: row for row in by_results}
        self.rebuilds_all = "transformers" in changed
        self.deployments = {}
        self.sources = work / "sources" / self.versions[1]
        self.sources.mkdir(parents=True, exist_ok=True)
        vllm_classes = self._clients_of("vllm")[1].ask(classes=True).result()["supported"]
        self.roster = {source.name: source for source in roster(vllm_classes)}
        self.outlines = {name: outline for name, outline in read_outlines().items() if name in self.roster}
        if unknown := self.only - self.roster.keys():
            sys.exit(f"{min(unknown)} is not a source of the conformance run.")

    def _clients_of(self, engine):
        return self.clients[COLUMNS[engine]]

    def _is_chosen(self, name):
        return not self.only or name in self.only

    def build(self):
        """Builds each source that is named or new, and surveys each class that an engine has yet to load."""
        names = self.only or (self.roster.keys() if self.rebuilds_all else self.roster.keys() - self.outlines.keys())
        sources = [self.roster[name] for name in sorted(names)]
        self.outlines |= new_outlines(sources, self.outlines, self.sources, self._clients_of("vllm"))
        write_outlines(self.outlines)
        for name, outline in self.outlines.items():
            control = self.rows.get((name, SOURCE))
            if control is None or control.fingerprint != digest_of(outline):
                self.rows[name, SOURCE] = Row(name, SOURCE, "table", digest_of(outline))
        for engine in SERVING:
            pending = (name for name in self.outlines if PENDING in self.rows[name, SOURCE].outcomes[COLUMNS[engine]])
            classes = {class_of(name) for name in self.only or pending}
            if classes:
                survey_classes(engine, classes, self.outlines, self.work / "hollow", self._clients_of(engine))

    def planned_sources(self):
        """The chosen sources, those that share a row of the product's table with one, and the references."""

        def keys_of(name):
            return {class_of(name), self.outlines[name]["config"].get("model_type", name)}

        chosen = {key for name in self.outlines if self._is_chosen(name) for key in keys_of(name)}
        return [name for name in sorted(self.outlines) if keys_of(name) & chosen or name in REFERENCES.values()]

    def try_all(self, use, cases_of):
        waiting = deque()
        for name in self.planned_sources():
            outline = self.outlines[name]
            scratch = Path(tempfile.mkdtemp(dir=self.work))
            subject = Subject(name, outline, write_hollow(outline, scratch / "hollow"), scratch)
            waiting.append(self._try(subject, use, cases_of))
            next(waiting[-1])
            while len(waiting) > AHEAD:
                next(waiting.popleft(), None)
        for rest in waiting:
            next(rest, None)
        self._save()

    def _whole(self, name):
        """The folder of a source with its weights, which is saved at its first use."""
        folder = self.sources / name
        if not folder.exists() and self.roster[name].is_derived:
            save_random(self.outlines[name], folder)
        elif not folder.exists():
            save_source(self.roster[name], folder)
        return folder

    def _save(self):
        write_results(self.versions, (row for row in self.rows.values() if row.source in self.outlines))

    def _try(self, subject, use, cases_of):
        """Converts and asks the engines, pauses, and then collects their answers."""
        name = subject.name
        marks, outputs = self._convert(subject, use, cases_of)
        asked = {}
        for ranks, own in outputs.items():
            for column in range(len(self.clients)) if self._is_chosen(name) else ():
                wanted = [mark for mark in own if self.known[mark].outcomes[column] == PENDING]
                if wanted or (ranks == 1 and self.rows[name, SOURCE].outcomes[column] == PENDING):
                    asked[ranks, column] = wanted, self._ask(name, column, ranks, [own[mark] for mark in wanted])
        yield
        self._collect(name, asked)
        stale = [key for key, row in self.rows.items() if key[0] == name and row.use == use]
        for key in stale:
            if key[1] not in (*marks, SOURCE):
                del self.rows[key]
        for case, mark in marks.items():
            if mark in self.known:
                self.rows[name, case] = self.known[mark]._replace(case=case, use=use)
        shutil.rmtree(subject.scratch)
        if asked:
            print(f"{name}: {sum(map(len, outputs.values()))} outputs", flush=True)
            self._save()

    def _convert(self, subject, use, cases_of):
        """Returns each case's fingerprint, and by ranks and fingerprint the outputs that an engine has yet to try."""
        name = subject.name
        marks = {}
        outputs = {1: {}, 2: {}}
        control = self.rows[name, SOURCE].outcomes
        for case in dict.fromkeys(cases_of(subject)) if {LOADS, PENDING} & set(control) else ():
            options = options_of(case)
            try:
                plan, deployment = subject.planned(case)
                _require_targets(deployment, options.get("target", ()))
            except InputError as error:
                if "target" in options:
                    marks[case] = None
                    self.rows[name, case] = Row(
                        name, case, use, REFUSED, NOT_TRIED * len(control), "", str(error)[:160]
                    )
                continue
            marks[case] = mark = fingerprint(subject, plan, case)
            self.deployments |= {(name, case): deployment} if use == "table" else {}
            ranks = options.get("tensor_parallel", 1)
            row = self.known.get(mark) or Row(name, case, use, mark)
            pending = [column for column, outcome in enumerate(row.outcomes) if outcome == PENDING]
            row = row.with_answers({column: None for column in pending if self._never_tries(name, column, ranks)})
            if PENDING in row.outcomes and self._is_chosen(name) and mark not in outputs[ranks]:
                try:
                    outputs[ranks][mark] = subject.convert(self._whole(name), case, plan, subject.scratch / mark)
                except InputError as error:  # nothing is written, so there is nothing to try
                    print(error, flush=True)
                    continue
            self.known[mark] = row
        return marks, outputs

    def _never_tries(self, name, column, ranks):
        engine = ENGINE_OF_COLUMN[column]
        if engine == "transformers" and (ranks > 1 or self.roster[name].is_derived):
            return True
        if ranks > 1 and is_split_on_one_gpu(name) and column != COLUMNS[engine].stop - 1:
            return True
        return not is_tried_in(engine, name) or self.rows[name, SOURCE].outcomes[column] not in (LOADS, PENDING)

    def _ask(self, name, column, ranks, outputs):
        if self._never_tries(name, column, ranks):
            return None
        source = str(self._whole(name))
        return self.clients[column].ask(source=source, ranks=ranks, outputs=outputs, with_draft=makers.has_draft(name))

    def _collect(self, name, asked):
        control_problems = {}
        problems = {}
        for (ranks, column), (marks, future) in sorted(asked.items()):
            control_problem, own = future.result() if future else (None, [])
            if ranks == 1 and self.rows[name, SOURCE].outcomes[column] == PENDING:
                control_problems[column] = control_problem
            for number, mark in enumerate(marks):
                problems.setdefault(mark, {})[column] = own[number] if own else None
        self.rows[name, SOURCE] = self.rows[name, SOURCE].with_answers(control_problems)
        for mark, by_column in problems.items():
            self.known[mark] = self.known[mark].with_answers(by_column)


def _require_targets(deployment, targets):
    for verdict in verdicts(deployment) if targets else ():
        if verdict.engine in targets and not verdict.loads:
            raise InputError(verdict.reason)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm_python", help="the Python of a venv that install.sh made")
    parser.add_argument("sglang_python", help="likewise")
    parser.add_argument("sources", nargs="*", help="try only these; the others keep their results")
    parser.add_argument("--again", action="store_true", help="also repeat what has a result")
    parser.add_argument("--work", type=Path, default=Path(".engines"), help="for the sources and the engines' logs")
    arguments = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    arguments.work.mkdir(exist_ok=True)
    before = changes.snapshot()
    pythons = {"vllm": arguments.vllm_python, "sglang": arguments.sglang_python}
    run = Run(pythons, arguments.work.resolve(), arguments.again, arguments.sources)
    run.build()
    run.try_all("table", measuring)
    tables.write_measured(run.versions, list(run.rows.values()), run.deployments, keeps_others=bool(run.only))
    run.try_all("check", checking)
    print(*changes.between(before, changes.snapshot()), sep="\n")
    return report(list(judged(run.planned_sources().__contains__)))


if __name__ == "__main__":
    sys.exit(main())
