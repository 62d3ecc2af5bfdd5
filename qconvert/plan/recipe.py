"""A recipe, from flags or from a TOML file."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.schemes.presets import W8A8, preset_named, scheme_named
from qconvert.schemes.scheme import Scheme

VERSION = 1
SKIP = "skip"  # in a file's [set]: a skip that the lines after it override
_KEYS: dict[str, type] = {"version": int, "scheme": str, "skip": list, "set": dict, "scale_rule": str, "margin": int}


@dataclass(frozen=True)
class Recipe:
    scheme: Scheme | None = None  # None leaves each weight in the scheme that it has
    skip: tuple[str, ...] = ()
    rules: tuple[tuple[str, Scheme | None], ...] = ()  # pattern and scheme, None for dense; the last match wins
    scale_rule: str | None = None
    margin: int | None = None
    skip_rules: frozenset[str] = frozenset()  # dense rules that stand for a skip, which later rules override
    from_file: bool = field(default=False, compare=False)
    typed: str = field(default="", compare=False)  # the scheme's name, if that says how activations are treated too
    sets_w8a8: bool = field(default=False, compare=False)  # a rule calls int8-row W8A8, and so asks for int8 inputs

    def then(self, other: "Recipe") -> "Recipe":
        """This recipe, overridden by another. Each pattern stands once, as it must in a file."""
        # Among flags a skip wins. One from a file takes its place after the file's rules, so that flags win over it.
        yielding = self.skip if self.from_file and other.rules else ()
        rules: dict[str, Scheme | None] = {}
        for pattern, scheme in (*self.rules, *((pattern, None) for pattern in yielding), *other.rules):
            rules.pop(pattern, None)
            rules[pattern] = scheme
        return Recipe(
            other.scheme or self.scheme,
            other.skip if yielding else self.skip + other.skip,
            tuple(rules.items()),
            self.scale_rule if other.scale_rule is None else other.scale_rule,
            self.margin if other.margin is None else other.margin,
            self.skip_rules.union(yielding).difference(dict(other.rules)) | other.skip_rules,
            typed=other.typed if other.scheme else self.typed,
            sets_w8a8=self.sets_w8a8 or other.sets_w8a8,
        )

    def toml(self) -> str:
        def text(value: object) -> str:
            return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

        top = {"version": VERSION, "scheme": self.typed or (self.scheme and self.scheme.name), "skip": self.skip}
        top |= {"scale_rule": self.scale_rule, "margin": self.margin}
        lines = [f"{key} = {text(value)}" for key, value in top.items() if value]
        rules = {pattern: scheme.name if scheme else "dense" for pattern, scheme in self.rules}
        if self.sets_w8a8:
            rules |= {pattern: "W8A8" for pattern, name in rules.items() if name == W8A8.scheme}
        rules |= dict.fromkeys(self.skip_rules, SKIP)
        return "\n".join([*lines, "", "[set]", *(f"{text(key)} = {text(name)}" for key, name in rules.items()), ""])


def make_recipe(
    scheme: str | None = None,
    skip: Iterable[str] = (),
    set: Mapping[str, str] | None = None,
    scale_rule: str | None = None,
    margin: int | None = None,
) -> Recipe:
    return Recipe(
        None if scheme is None else scheme_named(scheme),
        tuple(pattern.strip() for pattern in ([skip] if isinstance(skip, str) else skip)),
        tuple(
            (pattern.strip(), None if name.strip().lower() == "dense" else scheme_named(name))
            for pattern, name in (set or {}).items()
        ),
        scale_rule and scale_rule.strip().lower(),
        margin,
        typed=scheme.strip() if scheme and preset_named(scheme).activations else "",
        sets_w8a8=any(preset_named(name) == W8A8 for name in (set or {}).values()),
    )


def read_recipe(path: Path) -> Recipe:
    import tomllib  # most runs have no recipe file, and it takes as long to import as they do to plan

    try:
        if path.stat().st_size > limits.CONFIG_BYTES:
            raise InputError(f"it is past the limit of {limits.CONFIG_BYTES:,} bytes.")
        fields = _checked(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        rules = fields.pop("set", {})
        skips = {pattern: "dense" for pattern, name in rules.items() if name.strip().lower() == SKIP}
        recipe = make_recipe(**fields, set=rules | skips)
        return replace(recipe, skip_rules=frozenset(map(str.strip, skips)), from_file=True)
    except OSError as error:
        raise InputError(f"{path}: cannot read the recipe: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: it is not a TOML file in UTF-8 ({error}).") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    if not fields:
        raise InputError("the recipe is empty. Write it again, or leave out --recipe.")
    if isinstance(fields.get("skip"), str):
        fields["skip"] = [fields["skip"]]
    if type(fields.get("version")) is int and fields["version"] != VERSION:
        raise InputError(f"it is a recipe of version {fields['version']!r}, and this qconvert reads version {VERSION}.")
    for key, value in fields.items():
        if key not in _KEYS:
            raise InputError(f"there is no setting {key!r}. A recipe has {', '.join(_KEYS)}.")
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if type(value) is not _KEYS[key] or not all(isinstance(member, str) for member in members):
            hint = ' Quote each pattern, as in "*.down_proj" = "fp8-token".' if key == "set" else ""
            raise InputError(f"{key} is {value!r:.80}, which is the wrong kind of value.{hint}")
    return {key: value for key, value in fields.items() if key != "version"}
