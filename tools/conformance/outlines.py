"""The first part of the conformance run: each source's config and tensors, and how the engines build it."""

import copy
import json
import shutil
from collections import defaultdict

from qconvert.engines import ENGINES
from qconvert.engines.serving.layers import DRAFT, REMOVED, SUPPORTED
from qconvert.engines.serving.survey_rows import Surveyed, rows_of_class
from qconvert.models import layer_table
from qconvert.models.model import Model
from tools.conformance import makers
from tools.conformance.clients import first_answer
from tools.conformance.engine_tables import write_lines
from tools.conformance.headers import outline_of, write_hollow
from tools.conformance.results import LONGEST_PROBLEM
from tools.conformance.roster import OTHER_SHAPES_NAMES, class_of, is_tried_in
from tools.conformance.sources import save_source


def new_outlines(sources, outlines, folder, vllm):
    """Returns the outline of each of these sources that can be built. `outlines` has the other sources'."""
    found = {}
    for source in sources:
        shutil.rmtree(folder / source.name, ignore_errors=True)
        if not source.is_derived:
            try:
                save_source(source, folder / source.name)
                found[source.name] = outline_of(folder / source.name)
            except Exception as error:
                print(f"{source.name}: transformers does not build it small ({type(error).__name__})", flush=True)
    derived = [source for source in sources if source.is_derived]
    found |= _derived([source for source in derived if not source.base], {}, vllm)
    return found | _derived([source for source in derived if source.base], outlines | found, vllm)


def _derived(sources, bases, vllm):
    answers = {}
    for number, source in enumerate(sources):
        if source.base and source.base not in bases:
            continue
        renames = makers.RENAMES.get(source.name) or ({} if source.base else makers.RENAMES.get(class_of(source.name)))
        arguments = class_of(source.name), source.changes, renames or {}, copy.deepcopy(bases.get(source.base))
        answers[source.name] = first_answer(_in_turn(vllm, number), derive=arguments)
    found = {}
    for name, answer in answers.items():
        outline, problem = answer()
        if outline:
            found[name] = outline
        else:
            print(f"{name}: vLLM does not build it small ({problem})", flush=True)
    return found


def _in_turn(clients, number):
    """Returns an engine's clients with SM90 or SM100 first, so that two share the work."""
    oldest, *newer = clients
    return [*(reversed(newer) if number % 2 else newer), oldest]


def survey_classes(engine, classes, outlines, folder, clients):
    """Has an engine show how it builds the sources of these classes, and renews their rows of its table of layers."""
    names = [name for name in sorted(outlines) if class_of(name) in classes and name not in OTHER_SHAPES_NAMES]
    answers = {}
    for number, name in enumerate(name for name in names if is_tried_in(engine, name)):
        hollow = write_hollow(outlines[name], folder / name)
        request = {"survey": str(hollow), "tensors": outlines[name]["tensors"], "with_draft": makers.has_draft(name)}
        answers[name] = first_answer(_in_turn(clients, number), **request)
    surveyed = defaultdict(list)
    problems = {}
    for name, answer in answers.items():
        surveys, problem = answer()
        shapes = {tensor: tuple(shape) for tensor, (_, shape) in outlines[name]["tensors"].items()}
        if surveys:
            surveyed[class_of(name)].append(Surveyed(Model(outlines[name]["config"], shapes), surveys))
        else:
            problems[class_of(name)] = problem[:LONGEST_PROBLEM]
    _write_layers(engine, classes, surveyed, problems, clients[1])


def _write_layers(engine, renewed, surveyed, problems, client):
    known = ENGINES[engine].known
    lists = client.ask(classes=True).result()
    rows = {name: f"{SUPPORTED}\t{_why_unbuilt(engine, name, problems)}" for name in lists["supported"]}
    rows |= dict.fromkeys(lists.pop("removed", ()), REMOVED)
    for name, row in layer_table.rows_of(known.layers.path).items():
        is_current = name in rows or row.startswith("{")
        if is_current and name.removesuffix(DRAFT) not in renewed and row not in (SUPPORTED, REMOVED):
            rows[name] = row
    for checkpoints in surveyed.values():
        rows |= rows_of_class(checkpoints)
    heading = [
        f"# Written by `make engines` with {known.title} {client.version}.",
        "# class\tlayers, by method\trenames",
    ]
    write_lines(known.layers.path, heading + [f"{name}\t{row}" for name, row in sorted(rows.items())])
    if "text generation" in lists:
        makers.TEXT_CLASSES.write_text(json.dumps(lists["text generation"], indent=0) + "\n")


def _why_unbuilt(engine, name, problems):
    if engine == "vllm" and name in makers.UNBUILT:
        return makers.UNBUILT[name]
    return f"Its small model does not load ({problems[name]})" if name in problems else "No small model was tried"
