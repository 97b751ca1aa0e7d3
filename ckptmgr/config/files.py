"""Reads settings from a file, and applies the environment variables that override it."""

import codecs
import json
import re
import tomllib
from collections.abc import Callable, Collection, Hashable, Mapping
from difflib import get_close_matches
from pathlib import Path

from ckptmgr.errors import CheckpointError
from ckptmgr.logs import warn

_PREFIX = "CKPTMGR_"
_JSON_STRING = r'("(?:\\.|[^"\\])*")'
_COMMENT = re.compile(rf"{_JSON_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_JSON_STRING}|,(?=\s*[}}\]])")


def _load_json(text: str) -> object:
    """Parse JSON with comments and trailing commas. They are blanked, so errors keep their line."""
    for extra in (_COMMENT, _LAST_COMMA):
        text = extra.sub(lambda match: match[1] or re.sub(r"\S", " ", match[0]), text)
    return json.loads(text, object_pairs_hook=_once_each)


def _once_each(pairs: list[tuple[str, object]]) -> dict[str, object]:
    _refuse_repeats([key for key, _ in pairs])
    return dict(pairs)


def _refuse_repeats(keys: list[str]) -> None:
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"The key {key!r} appears twice. Keep one")


def _load_yaml(text: str) -> object:
    import yaml  # only here, so that the command line starts sooner

    class Loader(yaml.SafeLoader):
        def construct_mapping(
            self, node: yaml.MappingNode, deep: bool = False
        ) -> dict[Hashable, object]:
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            _refuse_repeats(keys)
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:  # its full text quotes the line, which may be a secret
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise ValueError(f"Line {line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


PARSERS: dict[str, Callable[[str], object]] = {
    ".toml": tomllib.loads,
    ".yaml": _load_yaml,
    ".yml": _load_yaml,
    ".json": _load_json,
}


def parse_file(path: Path) -> Mapping[str, object]:
    """Return the keys and values in a TOML, YAML or JSON file."""
    parse = PARSERS.get(path.suffix.lower())
    if parse is None:
        raise CheckpointError(f"Its name must end in one of {', '.join(PARSERS)}.")
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        values = parse(re.sub(r"\r\n?", "\n", text))
    except UnicodeDecodeError as error:
        raise CheckpointError(f"Byte {error.start} is not UTF-8: save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{error}.") from None
    if not isinstance(values, Mapping):
        raise CheckpointError("It must hold keys and values, `directory` at the least.")
    return values


def override(
    values: Mapping[str, object], environment: Mapping[str, str], keys: Collection[str]
) -> tuple[dict[str, object], list[str]]:
    """Apply `CKPTMGR_KEY` and `CKPTMGR_KEY__SUBKEY`. Return the result and the variables used."""
    result = dict(values)
    used = []
    for variable in sorted(name for name in environment if name.startswith(_PREFIX)):
        name = variable.removeprefix(_PREFIX).lower()
        key = next((key for key in keys if name == key or name.startswith(f"{key}_")), None)
        if key is None:
            for near in get_close_matches(name.partition("__")[0], keys, n=1, cutoff=0.75):
                warn(
                    "unknown-variable",
                    f"Ignoring {variable}. Did you mean {_PREFIX}{near.upper()}?",
                )
            continue
        subkeys = name.removeprefix(key).lstrip("_").split("__")
        path = [key, *filter(None, subkeys)]
        result = _with(result, path, _value_of(variable, environment[variable]))
        used.append(variable)
    return result, used


def _value_of(variable: str, text: str) -> object:
    if not text.lstrip().startswith(("[", "{")):
        return text or None
    try:
        return _load_json(text)
    except ValueError as error:
        raise CheckpointError(f"{variable} is not valid JSON: {error}.") from None


def _with(values: object, path: list[str], value: object) -> dict[str, object]:
    table = dict(values) if isinstance(values, Mapping) else {}
    if len(path) > 1:
        inner = table.get(path[0])
        if isinstance(inner, list):  # as in CKPTMGR_KEEP__0__LAST
            table[path[0]] = _with_item(inner, path[1:], value)
        else:
            table[path[0]] = _with(inner, path[1:], value)
    elif value is None:
        table.pop(path[0], None)
    else:
        table[path[0]] = value
    return table


def _with_item(values: list[object], path: list[str], value: object) -> list[object]:
    items = {str(index): item for index, item in enumerate(values)}
    if path[0] not in items:
        raise CheckpointError(
            f"A variable sets {path[0]!r} in a list of {len(items)}. Name an item by its "
            f"index, as in {_PREFIX}KEEP__0__LAST, or give the whole list as JSON."
        )
    return [*_with(items, path, value).values()]
