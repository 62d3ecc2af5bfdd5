"""The conformance run: puts qconvert's outputs through vLLM and transformers, and writes what the product says of them.

python -m tools.conformance VLLM_PYTHON [--again] [SOURCE]...

Named sources alone are built, surveyed and tried. With none named, a source is built only if it has an output with no
result. Whatever is not tried again keeps its result.
"""

import argparse
import json
import shutil
import sys
import tempfile
import warnings
from collections import deque
from itertools import chain
from pathlib import Path

import transformers

from qconvert.engines import verdicts
from qconvert.errors import InputError
from tools.conformance import clients, tables
from tools.conformance.cases import Subject, checking, fingerprint, measuring, options_of
from tools.conformance.headers import outline_of, read_outlines, write_hollow, write_outlines
from tools.conformance.results import FAILS, LOADS, NOT_TRIED, SOURCE, Row, read_results, write_results
from tools.conformance.roster import HELD_OUT_NAMES, REFERENCES, roster
from tools.conformance.sources import save_source
from tools.conformance.summary import REFUSED, judged, report

AHEAD = 4  # sources whose outputs wait for the engines


def _row(source, case, use, mark, problems):
    """`problems` has None where an engine did not try, and "" where it loaded."""
    outcomes = "".join(NOT_TRIED if each is None else FAILS if each else LOADS for each in problems)
    firsts = (next(filter(None, each), "")[:100] for each in (problems[1::-1], problems[2:]))
    return Row(source, case, use, mark, outcomes, *firsts)


def class_of(source_name):
    return source_name.partition("+")[0]


def _saved(source, folder):
    try:
        save_source(source, folder)
    except Exception as error:
        print(f"{source.name}: transformers does not build it small ({type(error).__name__})", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
    return folder.exists()


class Run:
    def __init__(self, vllm_python, work, again, only):
        self.work, self.only, self.engines = work, set(only), clients.start(vllm_python, work)
        self.classes = self.engines[-1].greeting.result()
        self.versions = [engine.greeting.result()["version"] for engine in self.engines[:3]]
        versions, rows = read_results()
        # A result stands for as long as the engines, and what they are shown, stay the same.
        rows = [row for row in rows if versions == self.versions and not (again and self._is_chosen(row.source))]
        self.known, self.rows = {row.fingerprint: row for row in rows}, {(row.source, row.case): row for row in rows}
        self.again = again
        self.outlines = read_outlines() if versions == self.versions else {}
        self.deployments = {}
        self.sources = work / "sources" / "-".join(self.versions)
        self.roster = {source.name: source for source in roster(self.classes["supported"])}
        if unknown := self.only - self.roster.keys():
            sys.exit(f"{min(unknown)} is not a source of the conformance run.")
        if self.only and versions != self.versions:
            sys.exit("The stored results are of other versions of the engines, so every source must run. Name none.")

    def _is_chosen(self, name):
        return not self.only or name in self.only

    def _classes_to_survey(self):
        """A class's row in the table of layers is made from all of its variants."""
        names = self.only or (self.roster.keys() if self.again else self.roster.keys() - self.outlines.keys())
        return {class_of(name) for name in names}

    def build(self):
        """Saves each source that is named or new, and has vLLM show how it builds it."""
        surveyed = self._classes_to_survey()
        self.outlines = {
            name: outline
            for name, outline in self.outlines.items()
            if name in self.roster and class_of(name) not in surveyed
        }
        kept = set(map(class_of, self.outlines))
        surveys = {}
        for source in self.roster.values():
            if class_of(source.name) not in surveyed:
                continue
            folder, noted = self.sources / source.name, self.sources / f"{source.name}.survey"
            if self.again and self._is_chosen(source.name):
                shutil.rmtree(folder, ignore_errors=True)
                noted.unlink(missing_ok=True)
            if not noted.exists():
                if folder.exists() or _saved(source, folder):
                    surveys[noted] = self.engines[3 + len(surveys) % 2].ask(survey=str(folder))
                else:
                    noted.write_text("null")
            if folder.exists():
                self.outlines[source.name] = outline_of(folder)
        for noted, survey in surveys.items():
            # Some architectures build on only some GPUs.
            others = (engine.ask(survey=str(noted.with_suffix(""))) for engine in self.engines[3:])
            noted.write_text(
                json.dumps(next(filter(None, (each.result()[0] for each in chain([survey], others))), None))
            )
        built = (name for name in self.outlines if class_of(name) in surveyed)
        found = {name: json.loads((self.sources / f"{name}.survey").read_text()) for name in built}
        found = {name: survey for name, survey in found.items() if survey and name not in HELD_OUT_NAMES}
        tables.write_layers(self.versions[2], self.classes, found, self.outlines, kept)
        write_outlines(self.outlines)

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
        if not folder.exists():
            save_source(self.roster[name], folder)
        return folder

    def _save(self):
        write_results(self.versions, (row for row in self.rows.values() if row.source in self.outlines))

    def _try(self, subject, use, cases_of):
        """Converts and asks the engines, pauses, and then collects their answers."""
        name, marks, outputs = subject.name, {}, {1: {}, 2: {}}
        control, is_chosen = self.rows.get((name, SOURCE)), self._is_chosen(name)
        for case in dict.fromkeys(cases_of(subject)) if not control or LOADS in control.outcomes else ():
            options = options_of(case)
            try:
                plan, deployment = subject.planned(case)
                if "target" in options and not (verdict := verdicts(deployment)[1]).loads:
                    raise InputError(verdict.reason)
            except InputError as error:
                if "target" in options:
                    marks[case] = None
                    self.rows[name, case] = Row(name, case, use, REFUSED, NOT_TRIED * 5, "", str(error)[:160])
                continue
            marks[case] = mark = fingerprint(subject, plan, case)
            self.deployments |= {(name, case): deployment} if use == "table" else {}
            fresh = outputs[options.get("tensor_parallel", 1)]
            if is_chosen and mark not in self.known and mark not in fresh:
                try:
                    fresh[mark] = subject.convert(self._whole(name), case, plan, subject.scratch / mark)
                except InputError as error:  # nothing is written, so there is nothing to try
                    print(error, flush=True)
        asked = {
            ranks: self._ask(subject, control, ranks, list(each.values()))
            for ranks, each in outputs.items()
            if each or (ranks == 1 and is_chosen and not control)
        }
        yield
        for ranks, futures in asked.items():
            answers = [future.result() if future else (None, []) for future in futures]
            if not control and ranks == 1:
                self.rows[name, SOURCE] = _row(name, SOURCE, "table", "-", [problem for problem, _ in answers])
            for number, mark in enumerate(outputs[ranks]):
                self.known[mark] = _row(name, "", use, mark, [each[number] if each else None for _, each in answers])
        stale = [
            key
            for key, row in self.rows.items()
            if key[0] == name and row.use == use and key[1] not in (*marks, SOURCE)
        ]
        for key in stale:
            del self.rows[key]
        for case, mark in marks.items():
            if mark in self.known:
                self.rows[name, case] = self.known[mark]._replace(case=case, use=use)
        shutil.rmtree(subject.scratch)
        if asked:
            print(f"{name}: {sum(map(len, outputs.values()))} outputs", flush=True)
            self._save()

    def _ask(self, subject, control, ranks, outputs):
        def ask(column, engine):
            if (column < 2 and ranks > 1) or (control and control.outcomes[column] != LOADS):
                return None
            return engine.ask(source=str(self._whole(subject.name)), ranks=ranks, outputs=outputs)

        return [ask(column, engine) for column, engine in enumerate(self.engines)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm_python", help="the Python of the venv that install.sh made")
    parser.add_argument("sources", nargs="*", help="try only these; the others keep their results")
    parser.add_argument("--again", action="store_true", help="also repeat what has a result")
    parser.add_argument("--work", type=Path, default=Path(".engines"), help="for the sources and the engines' logs")
    arguments = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    arguments.work.mkdir(exist_ok=True)
    run = Run(arguments.vllm_python, arguments.work.resolve(), arguments.again, arguments.sources)
    run.sources.mkdir(parents=True, exist_ok=True)
    run.build()
    run.try_all("table", measuring)
    tables.write_measured(run.versions, list(run.rows.values()), run.deployments, keeps_others=bool(run.only))
    run.try_all("check", checking)
    return report(list(judged(run.planned_sources().__contains__)))


if __name__ == "__main__":
    sys.exit(main())
