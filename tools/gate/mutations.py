"""Ways to break a whole release. Each changes a folder of links in place, and says whether it applied to it."""

import json
import re
from contextlib import contextmanager
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

INDEX = "model.safetensors.index.json"
CODES = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn)
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 1234\n"


class Mutation(NamedTuple):
    group: str
    name: str
    apply: object  # (folder, source folder) -> whether it changed anything
    needs_source: bool


MUTATIONS = []


def mutation(group, name, needs_source=False):
    def register(apply):
        MUTATIONS.append(Mutation(group, name, apply, needs_source))
        return apply

    return register


def write(path, content):
    """A new file, since the old one is a link to the sound release's."""
    path.unlink(missing_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return True


@contextmanager
def editing_json(path):
    document = json.loads(path.read_text())
    yield document
    write(path, json.dumps(document))


def read_tensors(folder):
    shards = {}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as held:
            shards[file] = {name: held.get_tensor(name) for name in held.offset_keys()}, held.metadata()
    return shards


def of_tensors(name, needs_source=False):
    """The change returns new values by name, None for a tensor that goes. Digests go too, or they would catch all."""

    def register(change):
        def apply(folder, source):
            shards = read_tensors(folder)
            theirs = {name: t for held, _ in read_tensors(source).values() for name, t in held.items()}
            changes = change(dict(sorted(item for held, _ in shards.values() for item in held.items())), theirs)
            for file, (held, metadata) in shards.items() if changes else ():
                if "qconvert" in (metadata or {}):
                    stamp = json.loads(metadata["qconvert"])
                    metadata["qconvert"] = json.dumps({key: stamp[key] for key in stamp if key != "digests"})
                kept = {key: new for key, old in held.items() if (new := changes.get(key, old)) is not None}
                file.unlink()
                save_file(kept, file, metadata)
            if changes and (folder / INDEX).exists():
                with editing_json(folder / INDEX) as index:
                    index["weight_map"] = {
                        k: v for k, v in index["weight_map"].items() if changes.get(k, 0) is not None
                    }
            return bool(changes)

        return mutation("tensors", name, needs_source)(apply)

    return register


def codes_in(tensors):
    is_codes = re.compile(r"\.(?:weight|weight_packed|qweight)$").search
    return [name for name, tensor in tensors.items() if is_codes(name) and tensor.dtype in CODES]


def last(tensors, pattern):
    return [name for name in tensors if re.search(pattern, name)][-1:]


def without(tensors, pattern):
    """All that share the part of the last matching name up to the match's end."""
    fronts = tuple(name[: re.search(pattern, name).end()] for name in last(tensors, pattern))
    return {name: None for name in tensors if name.startswith(fronts)}


def scaled(tensors, factor):
    module = codes_in(tensors)[-1].rpartition(".")[0]
    if (name := f"{module}.weight_global_scale") in tensors:
        return {name: tensors[name] / factor}
    names = last(tensors, rf"^{re.escape(module)}\.(?:weight_scale|weight_scale_inv|scales)$")
    return {name: (tensors[name].float() * factor).to(tensors[name].dtype) for name in names}


def zeroed(tensors, share):
    name = codes_in(tensors)[-1]
    codes = tensors[name].clone()
    codes.view(torch.uint8)[: max(int(len(codes) * share), 1)] = 0
    return {name: codes}


@of_tensors("two layers' codes exchanged", True)
def _(tensors, _):
    first, *others = codes_in(tensors)
    alike = [name for name in others if tensors[name].shape == tensors[first].shape]
    return {first: tensors[alike[0]].clone(), alike[0]: tensors[first].clone()} if alike else {}


@of_tensors("one norm not rescaled", True)
def _(tensors, source):
    norms = [name for name in tensors if "norm.weight" in name and name in source]
    return {name: source[name] for name in [n for n in norms if not torch.equal(tensors[n], source[n])][-1:]}


@of_tensors("one gain of a norm tripled", True)
def _(tensors, _):
    gains = {name: tensors[name].clone() for name in last(tensors, r"\.\d+\..*(?:[nN]orm\w*|ln_\w+)\.weight$")}
    for gain in gains.values():
        gain[gain.abs().argmax()] = 3 * gain[gain.abs().argmax()] + 0.01
    return gains


of_tensors("one layer's codes zeroed")(lambda tensors, _: zeroed(tensors, 1))
of_tensors("5% of a layer's codes zeroed", True)(lambda tensors, _: zeroed(tensors, 0.05))
of_tensors("one layer's scales 12% high", True)(lambda tensors, _: scaled(tensors, 1.12))
of_tensors("one layer's scales 12% low", True)(lambda tensors, _: scaled(tensors, 0.88))
of_tensors("one layer's scales NaN")(lambda tensors, _: scaled(tensors, float("nan")))
for kind, pattern in {
    "a block": r"\.(?:layers?|h|blocks?)\.1\.",
    "a norm": r"\.\d+\..*(?:[nN]orm\w*|ln_\w+)\.weight$",
    "a bias": r"\.\d+\..*(?:proj|dense|fc\d?)\.bias$",
    "an expert": r"\.experts\.3\.",
    "a router": r"\.(?:gate|router)\.weight$",
    "the embedding": r"(?:model\.embed_tokens|embed_in|word_embeddings|wte)\.weight$",
    "the head": r"^(?:lm_head|embed_out)\.weight$",
}.items():
    of_tensors(f"{kind} missing")(lambda tensors, _, pattern=pattern: without(tensors, pattern))


@mutation("tensors", "one bit flipped, with digests")
def _(folder, _):
    file = sorted(folder.glob("*.safetensors"))[-1]
    content = bytearray(file.read_bytes())
    content[-100] ^= 1
    return b'\\"digests\\"' in content[:4096] + content[4096:1000000] and write(file, bytes(content))


def of_config(name, pattern, change):
    def apply(folder, _):
        with editing_json(folder / "config.json") as config:
            level = config.get("text_config", config)
            level = level.get("rope_parameters") or level if "rope" in pattern else level
            keys = [key for key in level if re.fullmatch(pattern, key) and isinstance(level[key], int | float | str)]
            level |= {key: change(level[key]) for key in keys[:1]}
        return bool(keys)

    mutation("config", name, True)(apply)


of_config("one layer fewer", r"num_hidden_layers|n_layers?|num_layers|encoder_layers", lambda value: value - 1)
of_config("another vocabulary size", r"vocab_size", lambda value: value + 64)
of_config("other heads", r"num_attention_heads|n_heads?|num_heads|encoder_attention_heads", lambda value: value * 2)
of_config("another activation", r"hidden_act\w*|activation\w*(?<!dropout)|dense_act_fn", lambda _: "tanh")
of_config("another rope", r"rope_theta|rotary_emb_base", lambda value: value * 2)
of_config("another epsilon", r"\w+_eps(?:ilon)?", lambda value: value * 10)
of_config("another EOS", r"eos_token_id", lambda value: value + 1)


@mutation("config", "no quantization config")
def _(folder, _):
    for name in ("quantization_config.json", "quantize_config.json"):
        (folder / name).unlink(missing_ok=True)
    with editing_json(folder / "config.json") as config:
        return config.pop("quantization_config", None) is not None


@mutation("index", "a shard cut short")
def _(folder, _):
    file = sorted(folder.glob("*.safetensors"))[-1]
    return write(file, file.read_bytes()[:-1000])


@mutation("index", "a shard missing")
def _(folder, _):
    return (folder / INDEX).exists() and not sorted(folder.glob("*.safetensors"))[-1].unlink()


@mutation("index", "an entry names a file that is not there")
def _(folder, _):
    if not (folder / INDEX).exists():
        return False
    with editing_json(folder / INDEX) as index:
        index["weight_map"][min(index["weight_map"])] = "elsewhere.safetensors"
    return True


def of_file(name, file, needs_source=False):
    def register(change):
        return mutation("side files", name, needs_source)(
            lambda folder, _: (folder / file).exists() and change(folder / file) is not False
        )

    return register


@of_file("no vocabulary", "tokenizer.json")
def _(path):
    for pattern in ("tokenizer.json", "vocab.*", "*.model"):
        for file in path.parent.glob(pattern):
            file.unlink()
    return "tokenizer_class" in (path.parent / "tokenizer_config.json").read_text()


@of_file("no tokenizer at all", "tokenizer.json", True)
def _(path):
    for pattern in ("tokenizer*", "vocab.*", "*.model", "merges.txt", "special_tokens_map.json", "*.jinja"):
        for file in path.parent.glob(pattern):
            file.unlink()


@of_file("two tokens exchanged", "tokenizer.json", True)
def _(path):
    with editing_json(path) as tokenizer:
        held = tokenizer["model"]["vocab"]
        first, second = list(held)[150:152] if isinstance(held, dict) else (150, 151)
        held[first], held[second] = held[second], held[first]


@of_file("the tokenizer's case changed", "tokenizer.json", True)
def _(path):
    with editing_json(path) as tokenizer:
        tokenizer["normalizer"] = None if "Bert" in str(tokenizer["normalizer"])[:30] else {"type": "Lowercase"}


@of_file("another chat template", "tokenizer_config.json", True)
def _(path):
    write(path.with_name("chat_template.jinja"), "{% for message in messages %}{{ message.content }}{% endfor %}")


@of_file("another EOS to stop at", "generation_config.json", True)
def _(path):
    with editing_json(path) as config:
        stated, config["eos_token_id"] = "eos_token_id" in config, 77
    return stated


@of_file("another sampling rate or mean", "preprocessor_config.json", True)
def _(path):
    with editing_json(path) as config:
        config |= {"sampling_rate": 8000} if "sampling_rate" in config else {"image_mean": [0.1, 0.1, 0.1]}


of_file("tokenizer cut short", "tokenizer.json")(lambda path: write(path, path.read_bytes()[:-2000]))
of_file("tokenizer is a Git LFS pointer", "tokenizer.json")(lambda path: write(path, LFS_POINTER))
of_file("tokenizer is a dangling link", "tokenizer.json")(lambda path: path.unlink() or path.symlink_to("gone"))
