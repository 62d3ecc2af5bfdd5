"""Runs a model's constructor on a config of symbols, and lists its parameters as formulas."""

import contextlib
import copy
import dataclasses
import inspect
import opcode
import re
import sys
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from qconvert.models.formulas import INDICES
from tools.tables.expected import symbols
from tools.tables.expected.symbols import BUILTINS, Symbol, UnseenError, decide, formula, pin, symbol

SAMPLES = {"list[int]": [1], "bool": True, "int": 64, "float": 1.0}  # for a key that is None by default
# No parameter depends on these, and real configs differ in them.
IGNORED = re.compile(
    r"_.*|rope_(?:parameters|scaling)|.*token_ids?|dtype|id2label|label2id|model_type|output_attentions"
)
# Properties that cannot be computed on symbols. Each stands as a key that no config states.
OPAQUE = ("kv_sharing_modes",)
LAYERS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase)


@dataclass
class Trace:
    run: symbols.Run
    tensors: dict | None = None  # for each name, the counts of its indices and the formulas of its shape
    scopes: dict | None = None  # for each condition, the names of the modules that asked
    model: nn.Module | None = None
    refused: bool = False  # the constructor itself raised an error, as it does for a config that makes no sense
    error: str = ""


@cache
def fields_of(config_class):
    return {field.name: field for field in dataclasses.fields(config_class)}


def sections_of(config, path=""):
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from sections_of(value, f"{path}{key}.")


def is_derived(config, key):
    """Whether the config's class fills it in."""
    field = fields_of(type(config)).get(key)
    return vars(config).get(key) is not None and (field is None or field.default is None)


def _symbolic(config, path=""):
    made = copy.copy(config)
    state = vars(made)
    for key, value in state.items():
        if isinstance(value, PreTrainedConfig):
            state[key] = _symbolic(value, f"{path}{key}.")
    state |= {key: [str(each) for each in getattr(config, key)] for key in OPAQUE if hasattr(type(config), key)}
    state["_path"], state["_assigned"] = path, frozenset()
    return made


def _read(config, state, key):
    path, field = state["_path"] + key, fields_of(type(config)).get(key)
    value, kind = state.get(key), str(field.type) if field else "int"
    if (value is None or "None" in kind) and (value is None or field.default is not None):
        if decide(f"{path} is None", value is None):
            if key not in state:
                raise AttributeError(key)
            return None
        if value is None and (value := next((SAMPLES[name] for name in SAMPLES if name in kind), None)) is None:
            raise UnseenError(path)
    if isinstance(value, bool):
        return decide(path, value)
    if isinstance(value, dict):
        pin(f"{path} == {value!r}")
    return symbol(value, path)


def _reader(original):
    def read(config, key):
        state = object.__getattribute__(config, "__dict__")
        if key[0] == "_" or "_path" not in state or not sys._getframe(1).f_globals["__name__"].startswith(_CALLERS):
            return original(config, key)
        key = type(config).attribute_map.get(key, key)
        if key == "num_labels":
            return symbol(original(config, key), f"len({state['_path']}id2label)")
        is_code = key not in state and hasattr(type(config), key)
        if is_code or key in state["_assigned"] or IGNORED.fullmatch(key):
            return original(config, key)
        return _read(config, state, key)

    return read


_CALLERS = ("transformers.models.", "transformers.modeling_layers")


def _writer(original):
    def write(config, key, value):
        state = vars(config)
        if "_path" not in state or isinstance(getattr(type(config), key, None), property):
            original(config, key, value)
            return
        key = type(config).attribute_map.get(key, key)
        state[key], state["_assigned"] = value, state["_assigned"] | {key}

    return write


def _factory(original, empty, takes_fill):
    def make(*arguments, **options):
        sizes = options.get("size") or (arguments[0] if isinstance(arguments[0], list | tuple) else arguments)
        if not takes_fill and not all(isinstance(size, int) for size in sizes):
            return original(*arguments, **options)
        tensor = empty([symbols.plain(size) for size in sizes], dtype=options.get("dtype"), device="meta")
        storage = tensor.untyped_storage()
        symbols.run.sizes[storage._cdata] = storage, tensor.shape, tuple(map(formula, sizes))
        return tensor

    return make


def _nothing(*arguments, **options):
    pass


@contextlib.contextmanager
def weightless():
    """Builds models without values, and spends no time on initialising them."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.device("meta"))
        for layer in LAYERS:
            stack.enter_context(patch.object(layer, "reset_parameters", _nothing))
        stack.enter_context(patch.object(PreTrainedModel, "init_weights", _nothing))
        stack.enter_context(patch.object(PreTrainedModel, "can_generate", classmethod(_nothing)))
        yield


@contextlib.contextmanager
def tracing(model):
    """Within this, `trace` works for the architecture of this ordinary model."""
    module_init, model_init = nn.Module.__init__, PreTrainedModel.__init__

    def note_loops(module, *arguments, **options):
        module_init(module)
        vars(module)["_loops"] = tuple(symbols.run.loops)

    def note_type(inner, config, *arguments, **options):
        model_init(inner, config, *arguments, **options)
        if path := vars(config).get("_path"):
            pin(f"{path}model_type == {config.model_type!r}")
            symbols.run.askers.setdefault(f"{path}model_type == {config.model_type!r}", []).append(inner)

    configs = {type(section) for _, section in sections_of(model.config)}
    classes = {type(module) for module in model.modules()}
    files = {sys.modules[each.__module__] for each in classes | configs if each.__module__.startswith(_CALLERS)}
    changes = [(nn.Module, "__init__", note_loops), (PreTrainedModel, "__init__", note_type)]
    changes += [(PreTrainedModel, "post_init", _nothing)]
    changes += [(each, "__getattribute__", _reader(each.__getattribute__)) for each in configs]
    changes += [(each, "__setattr__", _writer(each.__setattr__)) for each in configs]
    for name in ("empty", "zeros", "ones", "rand", "randn", "full"):
        changes.append((torch, name, _factory(getattr(torch, name), torch.empty, name == "full")))
    # These are slow to build and have no parameters.
    rotary = {type(each) for each in model.modules() if type(each).__name__.endswith("RotaryEmbedding")}
    rotary -= {type(each) for each in model.modules() if type(each) in rotary and each.state_dict()}
    changes += [(each, "__init__", note_loops) for each in rotary]
    with contextlib.ExitStack() as stack:
        stack.enter_context(weightless())
        for owner, name, value in changes:
            stack.enter_context(patch.object(owner, name, value))
        for file in files:
            stack.enter_context(patch.dict(vars(file), BUILTINS))
        yield


def needs_buffer(name):
    """Older files lack other buffers, which hold nothing learnt."""
    return name.endswith(("bias", "running_mean", "running_var"))


def _walk(module, name, counts, trace, names):
    names.setdefault(id(module), name)
    kept = module._buffers.keys() - module._non_persistent_buffers_set
    buffers = {key: module._buffers[key] for key in sorted(kept) if needs_buffer(key)}
    for key, tensor in (module._parameters | buffers).items():
        if tensor is not None and not key.isdigit():
            _, shape, sizes = trace.run.sizes.get(tensor.untyped_storage()._cdata, (None, None, None))
            trace.tensors[name + key] = counts, sizes if shape == tensor.shape else (None,) * tensor.ndim
    for key, child in module._modules.items():
        loops = vars(child).get("_loops", counts) if child is not None else None
        if loops is not None and len(loops) <= len(counts):
            _walk(child, f"{name}{key}.", counts, trace, names)
        elif loops and loops[:-1] == counts and list(module._modules) == ["0"]:
            _walk(child, f"{name}{{{INDICES[len(counts)]}}}.", loops, trace, names)
        elif child is not None:
            names |= {id(inner): f"{name}{key}." for inner in child.modules()}


def trace(model_class, config, forced):
    """The pooler is left out, since many files of base models lack it."""
    made = Trace(symbols.begin(forced))
    try:
        made.model = model_class(_symbolic(config), **_options(model_class))
    except Exception as error:
        last = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        by_raise = last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE
        made.refused = by_raise and last.tb_frame.f_globals["__name__"].startswith(_CALLERS)
        made.error = repr(error)
        return made
    made.tensors, names = {}, {}
    _walk(made.model, "", (), made, names)
    made.scopes = {key: {names.get(id(each), "") for each in askers} for key, askers in made.run.askers.items()}
    return made


_RAISE = opcode.opmap["RAISE_VARARGS"]


@cache
def _options(model_class):
    return {"add_pooling_layer": False} if "add_pooling_layer" in inspect.signature(model_class).parameters else {}


def derivations(config):
    """The formulas by which a config's class fills in keys from others, where it takes no decision to do so."""
    derived = [key for key in vars(config) if type(vars(config)[key]) is int and is_derived(config, key)]
    made = copy.copy(config)
    vars(made).update({key: symbol(value, f"@{key}") for key, value in vars(config).items() if type(value) is int})
    vars(made).update(dict.fromkeys(derived))
    run = symbols.begin({})
    with contextlib.suppress(Exception), patch.object(type(config), "__setattr__", object.__setattr__):
        made.__post_init__()
    found = {key: vars(made)[key].formula for key in derived if isinstance(vars(made)[key], Symbol)}
    return found if not any("<" in condition for condition in run.decisions) else {}
