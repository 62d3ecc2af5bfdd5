"""Writes the table of what configs mean, by loading every config of transformers with one key changed at a time.

python -m tools.tables.config_defaults PYTHON_WITH_TRANSFORMERS_4

It needs diffusers too. The classes of tokenizers, processors and diffusers are read and not run, since many need
packages or files of their own.
"""

import ast
import contextlib
import copy
import importlib.metadata
import importlib.util
import inspect
import json
import math
import re
import subprocess
import sys
import warnings
from collections import defaultdict
from itertools import product
from pathlib import Path

import transformers
from transformers import configuration_utils, image_utils

from qconvert.checks.files.config_defaults import (
    COMMON,
    TABLE,
    UNKNOWN,
    Defaults,
    Settings,
    apply_rule,
    defaults_of,
    leaves,
)

OLDER = """
import contextlib, json, transformers
found = {"*": transformers.PretrainedConfig().to_dict(), "generation": transformers.GenerationConfig().to_dict()}
for name in transformers.CONFIG_MAPPING:
    with contextlib.suppress(Exception):
        found[name] = json.loads(transformers.CONFIG_MAPPING[name]().to_json_string())
print(json.dumps([transformers.__version__, found]))
"""
ROPE = {"rope_theta": 10000.0, "partial_rotary_factor": 0.5, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}
PLAIN = int | float | str | list | tuple
READ_BY_NAME = re.compile(r"""kwargs\.(?:pop|get)\(\s*"(\w+)"(?:,\s*([^(),]+))?""")
CLASS_FILES = ("image_processing_*", "video_processing_*", "feature_extraction_*", "processing_*", "tokenization_*")


def dotted(config):
    return {".".join(key): value for key, value in leaves(config)}


def loader(config_class):
    def load(settings):
        """The settings as loaded and written again, or None if they are refused."""
        nested = {}
        for name, value in settings.items():
            part, _, key = name.rpartition(".")
            (nested.setdefault(part, {}) if part else nested)[key] = copy.deepcopy(value)
        with contextlib.suppress(Exception):
            return dotted(json.loads(json.dumps(config_class(**nested).to_dict())))

    return load


def others(value):
    """Values to try in its place."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2 or value + 1]
    if isinstance(value, str):
        return [value + "x", "gated-gelu"]
    if isinstance(value, list) and value and all(type(each) is int for each in value):
        return [[each * 2 for each in value]]
    if isinstance(value, list) and value:
        return [value[1:] + value[:1]] if value[1:] != value[:-1] else []
    return [value] if isinstance(value, dict) and "factor" in value else [6] if value is None else []


def candidates(config_class, base, older):
    """Keys to try, with their defaults: the class's own, its parts', and those that it or an older version reads."""
    found = {name: value for name, value in older.items() if not isinstance(value, dict)}
    for name, default in READ_BY_NAME.findall(inspect.getsource(config_class)):
        with contextlib.suppress(ValueError, SyntaxError):
            found[name] = ast.literal_eval(default or "None") or found.get(name)
    own = {name: value for name, value in base.items() if "." not in name}
    if "text_config" in config_class.sub_configs and "text_config" in inspect.getsource(config_class.__post_init__):
        found = {name[12:]: value for name, value in base.items() if re.fullmatch(r"text_config\.\w+", name)} | found
    shared = {*own, "hidden_size"} - vars(transformers.PreTrainedConfig()).keys()
    nested = {name: value for name, value in base.items() if name.partition(".")[2] in shared}
    rope = ROPE if any("rope_parameters" in name for name in base) else {}
    found = found | nested | own | rope
    return {name: value for name, value in found.items() if name != "model_type" and dotted({name: 0})}


def probe(config_class, older):
    load, row = loader(config_class), defaultdict(dict)
    row["renamed"] = {alias: [name] for alias, name in config_class.attribute_map.items() if alias != name}
    if (base := load({})) is None:  # it cannot be built without its parts
        fields = vars(config_class).items()
        row["values"] = {name: value for name, value in fields if name in config_class.__dataclass_fields__}
        row["values"] = {name: value for name, value in row["values"].items() if isinstance(value, PLAIN)}
        return row
    row["values"], inputs, tried = dict(base), defaultdict(dict), candidates(config_class, base, older)
    for name, default in tried.items():
        if name in row["renamed"]:
            continue
        if base.get(name) is not None and load({name: None}) == base:
            row["filled"][name] = None
        for value in others(default):
            if (loaded := load({name: value})) is None:
                continue
            changed = {key for key in base | loaded if key != name and loaded.get(key) != base.get(key)}
            mark, suffix = (value["factor"], ".factor") if isinstance(value, dict) else (value, "")
            landed = [key.removesuffix(suffix) for key in sorted(changed) if repr(loaded.get(key)) == repr(mark)]
            if landed and (name not in loaded or name in ROPE):
                row["renamed"][name] = landed
                break
            if name in ROPE:
                break
            if name not in loaded:
                row["consumed"][name] = None
            elif name in base and loaded[name] == base[name] != value:
                switches = [key for key, each in base.items() if isinstance(each, bool) and key != name]
                gates = (key for key in switches if (load({name: value, key: not base[key]}) or {}).get(name) == value)
                row["forced"][name] = list(gates)
            for key in changed - {"id2label", "label2id"}:
                inputs[key].setdefault(name, []).append((value, loaded.get(key)))
                row["values"].setdefault(name, default)
    row["derived"] = {key: fit(key, seen, load, row["values"]) for key, seen in sorted(inputs.items())}
    for part, spec in config_class.sub_configs_defaults.items():
        is_fixed = issubclass(spec.config_class, transformers.PreTrainedConfig)
        row["parts"][part] = spec.config_class.model_type if is_fixed else base.get(f"{part}.model_type", "")
        if is_fixed:
            row["fixed"][part] = None
    return row


def fit(key, seen, load, base):
    """The first rule that gives what the loader does, on the changes that showed its inputs and on others."""
    for rule in guesses(key, seen, load, base):
        used = [name for name in seen if name in (rule.get("copy"), rule.get("count"), rule.get("period"))]
        used = used or list(rule["powers"])
        trials = [({name: value}, result) for name in used for value, result in seen[name]]
        whole = [name for name in used if type(base[name]) is int]
        changes = [{name: base[name] * times + more} for name in whole for times, more in ((3, 0), (1, 1), (0, 2))]
        changes.append({name: base[name] * times for times, name in enumerate(whole, 3)})
        trials += [(change, loaded.get(key)) for change in changes if change and (loaded := load(change))]
        results = [(apply_rule(rule, base | change, set(change)), result) for change, result in trials]
        if all(a == b or (type(a) is type(b) is float and math.isclose(a, b)) or a is UNKNOWN for a, b in results):
            return {"from": list(seen)} | rule
    return {"from": list(seen)}


def guesses(key, seen, load, base):
    value = base.get(key)
    yield from ({"copy": name} for name in seen if base[name] == value or seen[name][0][0] == seen[name][0][1])
    sizes = [name for name in seen if type(base[name]) in (int, float) and base[name] > 0]
    if type(value) in (int, float) and value:
        ratios = {name: seen[name][0][1] / value for name in sizes if type(seen[name][0][1]) in (int, float)}
        if powers := {name: round(math.log2(ratio) * 2) / 2 for name, ratio in ratios.items() if ratio > 0}:
            times = value / math.prod(base[name] ** power for name, power in powers.items())
            yield {"powers": powers, "times": round(times, 12), "whole": type(value) is int}
    for count in (name for name in sizes if isinstance(value, list) and base[name] == len(value)):
        layers = (load({count: 61}) or {}).get(key) or []
        for first, period, last in product(range(5), range(1, 13), (0, 1)) if len(layers) == 61 else ():
            rule = {"count": count, "first": layers[:first], "cycle": layers[first : first + period]}
            rule["last"] = layers[61 - last :]
            if apply_rule(rule, {count: 61}, {count}) == layers:
                yield from (rule | {"period": name} for name in sizes if base[name] == period and name != count)
                yield rule


def settled(values, row):
    """Dotted values under their present keys."""
    nested = {}
    for name, value in values.items():
        *parents, key = name.split(".")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[key] = value
    return {".".join(key): value for key, value in Settings.of(nested, Defaults(renamed=row["renamed"])).stated.items()}


def model_rows(older):
    classes = {name: transformers.CONFIG_MAPPING[name] for name in transformers.CONFIG_MAPPING}
    pending = list(classes.values())
    for config_class in pending:  # some parts have a type that AutoConfig does not know
        for part in config_class.sub_configs.values():
            if getattr(part, "model_type", "") and part.model_type not in classes:
                classes[part.model_type] = part
                pending.append(part)
    for name, config_class in classes.items():
        yield name, probe(config_class, older.get(name, {}))


def compact(rows, older):
    """Leaves out what the common row or a part's own row says already."""
    common = rows[COMMON]["values"]
    for row in rows.values():
        row["values"] = settled(row["values"], row)
    full = {name: row["values"] for name, row in rows.items()}
    for name, row in rows.items():

        def inherited(key, row=row):
            part, _, rest = key.partition(".")
            own = full.get(row["parts"].get(part), {})
            return own.get(rest, common.get(rest)) if part in row["parts"] else None

        before = settled(dotted(older.get(name, {})), row).items() if name != COMMON else ()
        row["older"] = {key: value for key, value in before if value != full[name].get(key, inherited(key))}
        row["values"] = {
            key: value
            for key, value in full[name].items()
            if value != inherited(key) or key.endswith(".model_type") or any(key in r["from"] for r in rules(row))
            if name == COMMON or key not in SHARED or value != common.get(key)
        }


SHARED = ("output_hidden_states", "output_attentions", "return_dict", "chunk_size_feed_forward", "is_encoder_decoder")


def rules(row):
    return row["derived"].values()


def literal(node):
    """Defaults are literals, sums of them, and the constants of image_utils."""
    if any(isinstance(each, ast.Call | ast.Lambda) for each in ast.walk(node)):
        raise ValueError
    return json.loads(json.dumps(eval(ast.unparse(node), {"__builtins__": {}}, vars(image_utils))))


def class_rows(files, wanted=lambda init: True):
    for file in sorted(files):
        for node in ast.parse(file.read_text()).body:
            if not isinstance(node, ast.ClassDef) or node.name.endswith(("Kwargs", "Pil", "Output")):
                continue
            init = next((each for each in node.body if getattr(each, "name", "") == "__init__"), None)
            assigned = (each for each in node.body if isinstance(each, ast.Assign))
            pairs, values = [(ast.unparse(each.targets[0]), each.value) for each in assigned], {}
            if init:
                pairs += zip((each.arg for each in reversed(init.args.args)), init.args.defaults[::-1], strict=False)
            for name, default in pairs:
                with contextlib.suppress(Exception):
                    values[name] = literal(default)
            values = {name: value for name, value in dotted(values).items() if value is not None}
            if values and wanted(init):
                yield node.name, {"values": values}


def write(rows, versions):
    lines = [f"# Written by tools/tables/config_defaults.py with {versions}."]
    for name, row in sorted(rows.items()):
        fields = {key: list(each) if key in ("filled", "consumed", "fixed") else each for key, each in row.items()}
        lines.append(f"{name}\t{json.dumps({k: v for k, v in fields.items() if v}, separators=(',', ':'))}")
    TABLE.write_text("\n".join(lines) + "\n")


def main(older_python):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    version, older = json.loads(subprocess.run([older_python, "-c", OLDER], capture_output=True, check=True).stdout)
    generation = transformers.GenerationConfig._get_default_generation_params()
    common = defaultdict(dict, values=dotted(older[COMMON]) | generation | {"num_labels": 2}, consumed=generation)
    common["renamed"] = {old: [new] for old, new in configuration_utils._LEGACY_LAYER_TYPE_REMAP.items()}
    write({COMMON: common}, "nothing else yet")  # `Settings` reads this row
    assert defaults_of(COMMON).renamed
    rows = {COMMON: common, **dict(model_rows(older))}
    compact(rows, older)
    rows["GenerationConfig"] = {"values": dotted(older["generation"]) | generation}
    models = Path(transformers.__file__).parent / "models"
    rows |= class_rows(file for pattern in CLASS_FILES for file in models.glob(f"*/{pattern}.py"))
    diffusers = Path(importlib.util.find_spec("diffusers").origin).parent
    rows |= class_rows(diffusers.rglob("*.py"), lambda init: init and "register_to_config" in ast.unparse(init)[:40])
    versions = f"transformers {transformers.__version__} and {version}"
    write(rows, f"{versions}, and diffusers {importlib.metadata.version('diffusers')}")
    print(f"{len(rows)} rows")


if __name__ == "__main__":
    main(*sys.argv[1:])
