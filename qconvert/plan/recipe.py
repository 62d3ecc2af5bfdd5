"""A recipe says which layers get which scheme. It comes from flags, from a TOML file, or from both."""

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
_SETTING_TYPES: dict[str, type] = {
    "version": int,
    "scheme": str,
    "skip": list,
    "set": dict,
    "scale_rule": str,
    "margin": int,
}


@dataclass(frozen=True)
class Recipe:
    """The default scheme, the layers to skip, and rules that give other layers a scheme of their own."""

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
        """Returns this recipe overridden by another. Each pattern stands once, as it must in a file."""
        # Among flags, a skip wins. A file's skips become its last rules, so that flags win over them.
        demoted_skips = self.skip if self.from_file and other.rules else ()
        demoted_rules = [(pattern, None) for pattern in demoted_skips]
        rules: dict[str, Scheme | None] = {}
        for pattern, scheme in (*self.rules, *demoted_rules, *other.rules):
            rules.pop(pattern, None)  # a repeated pattern moves to the end
            rules[pattern] = scheme
        overridden = {pattern for pattern, _ in other.rules}
        skip_rules = self.skip_rules.union(demoted_skips) - overridden
        return Recipe(
            scheme=other.scheme or self.scheme,
            skip=other.skip if demoted_skips else self.skip + other.skip,
            rules=tuple(rules.items()),
            scale_rule=self.scale_rule if other.scale_rule is None else other.scale_rule,
            margin=self.margin if other.margin is None else other.margin,
            skip_rules=skip_rules | other.skip_rules,
            typed=other.typed if other.scheme else self.typed,
            sets_w8a8=self.sets_w8a8 or other.sets_w8a8,
        )

    def toml(self) -> str:
        """Returns the text of a file from which `read_recipe` gives this recipe again."""
        scheme_name = self.scheme.name if self.scheme else None
        settings = {
            "version": VERSION,
            "scheme": self.typed or scheme_name,
            "skip": self.skip,
            "scale_rule": self.scale_rule,
            "margin": self.margin,
        }
        rules = {pattern: self._name_in_file(scheme) for pattern, scheme in self.rules}
        rules |= dict.fromkeys(self.skip_rules, SKIP)
        lines = [f"{key} = {_toml_value(value)}" for key, value in settings.items() if value]
        lines += ["", "[set]"]
        lines += [f"{_toml_value(pattern)} = {_toml_value(name)}" for pattern, name in rules.items()]
        return "\n".join(lines) + "\n"

    def _name_in_file(self, scheme: Scheme | None) -> str:
        if scheme is None:
            return "dense"
        if self.sets_w8a8 and scheme.name == W8A8.scheme:
            return "W8A8"
        return scheme.name


def _toml_value(value: object) -> str:
    """Writes a string, a number or a list of strings. JSON's spelling is TOML's too, but for the character DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def make_recipe(
    scheme: str | None = None,
    skip: Iterable[str] = (),
    set: Mapping[str, str] | None = None,
    scale_rule: str | None = None,
    margin: int | None = None,
) -> Recipe:
    """Makes a recipe from the values of the flags of the same names. Raises InputError for an unknown scheme."""
    default_scheme = None if scheme is None else scheme_named(scheme)
    skipped = [skip] if isinstance(skip, str) else skip
    named_rules = set or {}
    rules = []
    for pattern, name in named_rules.items():
        is_dense = name.strip().lower() == "dense"
        rules.append((pattern.strip(), None if is_dense else scheme_named(name)))
    typed = ""
    if scheme and preset_named(scheme).activations:
        typed = scheme.strip()
    return Recipe(
        scheme=default_scheme,
        skip=tuple(pattern.strip() for pattern in skipped),
        rules=tuple(rules),
        scale_rule=None if scale_rule is None else scale_rule.strip().lower(),
        margin=margin,
        typed=typed,
        sets_w8a8=any(preset_named(name) == W8A8 for name in named_rules.values()),
    )


def read_recipe(path: Path) -> Recipe:
    """Reads a recipe's TOML file. Any fault in it is an InputError that names the file."""
    import tomllib  # most runs have no recipe file, and it takes as long to import as they do to plan

    try:
        if path.stat().st_size > limits.CONFIG_BYTES:
            raise InputError(f"it is past the limit of {limits.CONFIG_BYTES:,} bytes.")
        text = path.read_text(encoding="utf-8-sig")
        fields = _checked(tomllib.loads(text))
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
    """Returns a file's settings, less its version, once each is known to have the right name and type."""
    if not fields:
        raise InputError("the recipe is empty. Write it again, or leave out --recipe.")
    if isinstance(fields.get("skip"), str):
        fields["skip"] = [fields["skip"]]
    if type(fields.get("version")) is int and fields["version"] != VERSION:
        raise InputError(f"it is a recipe of version {fields['version']!r}, and this qconvert reads version {VERSION}.")
    for key, value in fields.items():
        if key not in _SETTING_TYPES:
            raise InputError(f"there is no setting {key!r}. A recipe has {', '.join(_SETTING_TYPES)}.")
        if type(value) is not _SETTING_TYPES[key] or not _holds_only_text(value):
            message = f"{key} is {value!r:.80}, which is the wrong kind of value."
            if key == "set":
                message += ' Quote each pattern, as in "*.down_proj" = "fp8-token".'
            raise InputError(message)
    return {key: value for key, value in fields.items() if key != "version"}


def _holds_only_text(value: object) -> bool:
    """Whether all the members of a list or a table are strings. Any other value passes."""
    if isinstance(value, dict):
        value = list(value.values())
    return not isinstance(value, list) or all(isinstance(member, str) for member in value)
