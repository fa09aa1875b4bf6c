"""Keeps secrets out of reports.

A secret is known by the name that it is given under: that of an environment variable, an option or
a key of a YAML file. Its value is then hidden wherever it turns up, as in an exception's message.
Some are also known by their form, such as the password in a URL.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any
from urllib.parse import quote

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"(?:token|secret|pass(?:word|wd|phrase|code)|credential|authorization|cookie|webhook"
    r"|(?:api|access|secret|private|licen[cs]e|account|auth|signing|subscription)_?key"
    r"|(?:^|_)(?:auth|bearer|pat|dsn|jwt|sig|signature)|^pass"
    r"|(?<!low)(?<!high)(?<!band)(?<!ward)_pass|_pwd)s?(?:_?\d+|_value)?$"
)
_MAY_BE_SECRET_NAME = re.compile(r"(?:^|_)(?:key|licen[cs]e|token|secret|password)(?:_|$)")
_NAMES_A_PLACE = re.compile(r"_(?:env|file|path|dir|name)$")
_NAMES_A_VERSION = re.compile(r"sha|hash|digest|commit|revision|version|tag|(?:^|_)u?id$")
_RANDOM = re.compile(r"(?=.*\d[a-zA-Z]+\d)[\w+=-][\w+/=-]{11,}")
_SWITCH = re.compile(r"true|false|none|null|auto|\d{0,5}|.{0,3}|\*+", re.I)
_PICTURE = re.compile(r"[\w+/]{2000,}=*")
_BY_FORM = (
    re.compile(r"(?<=://)[^\s/'\"]+(?=@)"),
    re.compile(r"(?<![^\s='\"])[\w.-]+:[^\s/@'\"]+(?=@[\w.-]+:\d)"),
    re.compile(r"(?<=\bBearer )[\w.~+/=-]{8,}|(?<=\bBasic )[A-Za-z\d+/]{6,}={1,2}"),
    re.compile(r"\b(?:gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[abp]-)(?=[\w-]*[A-Z\d])[\w-]{20,}"),
    re.compile(r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+|\bAKIA[A-Z\d]{16}\b"),
    re.compile(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*KEY-----|\Z)"),
)
# As in `token=x`, `'token': 'x'`, `--token x`, `'--token', 'x'` and `token: x1`.
_NAMED = re.compile(
    r"""(?<![\w-])(?=(--[\w-]+(?=['"]?,?\ )|[\w-]+(?=['"]?\ ?[=:]))"""
    r"""(?:['"]?\ ?[=:,]?\ ?b?['"]([^'"\n]+)['"]"""
    r"""|(?:=|(?<!:)\ (?=\S*\d)|:\ (?=\S*\d))([^\s'"&,;)\]]+)))"""
)

_known: set[str] = set()


def _is_secret(name: object, value: object) -> bool:
    if not isinstance(value, str | int) or _SWITCH.fullmatch(str(value)):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", str(name)).lower()
    if not re.fullmatch(r"\w+", words) or _NAMES_A_PLACE.search(words):
        return False
    is_likely = _MAY_BE_SECRET_NAME.search(words) and _RANDOM.fullmatch(str(value))
    return bool(is_likely or _SECRET_NAME.search(words))


def _named_values(data: object, name: object = "", depth: int = 0) -> Iterator[tuple[object, Any]]:
    """Yield each value with its key, or in a command line, with the option before it."""
    if depth > 32:
        return
    if isinstance(data, Mapping):
        for key, value in data.items():  # a list of variables has {name: X, value: Y}
            yield from _named_values(
                value, data.get("name", key) if key == "value" else key, depth + 1
            )
    elif isinstance(data, list | tuple):
        for option, value in zip(_names_in(data, name), data, strict=True):
            yield from _named_values(value, option, depth + 1)
    else:
        yield name, data


def _names_in(values: Sequence[object], name: object) -> list[object]:
    before = [None, *values][: len(values)]
    return [word if isinstance(word, str) and word.startswith("--") else name for word in before]


def _secrets_in(text: str) -> Iterator[str]:
    for form in _BY_FORM:
        for found in form.findall(text):
            yield from (found, found.rpartition(":")[2])
    for name, quoted, bare in _NAMED.findall(text):
        if _is_secret(name, quoted or bare):
            yield quoted or bare


def _keep(secret: str) -> None:
    """With the spellings that a message may give it."""
    for text in (secret.strip(), repr(secret)[1:-1], quote(secret, safe="", errors="replace")):
        if not _SWITCH.fullmatch(text):
            _known.add(text)


def remember(settings: object) -> None:
    """Learn the secrets among these settings."""
    for name, value in _named_values(settings):
        if _is_secret(name, value):
            _keep(str(value))
        if name == "api_key_env":
            _keep(os.environ.get(str(value), ""))
        for secret in _secrets_in(value) if isinstance(value, str) else ():
            _keep(secret)


def remember_foreign(options: Mapping[str, object]) -> None:
    """Learn the secrets among others' options, where any value that looks random may be one."""
    remember(options)
    for name, value in _named_values(options):
        is_random = isinstance(value, str) and _RANDOM.fullmatch(value)
        if is_random and not (_NAMES_A_VERSION.search(str(name)) or os.path.exists(value)):
            _keep(value)


@cache
def _remember_variable(name: str, value: str) -> None:
    remember({name: value})


def hidden(data: Any) -> Any:
    """Return text or plain data with `HIDDEN` in the place of each secret."""
    for name, value in os.environ.items():
        _remember_variable(name, value)
    # A short secret may also be a part of an ordinary word.
    known = [
        re.escape(secret) if len(secret) >= 12 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        for secret in sorted(_known, key=len, reverse=True)
    ]
    return _hidden(data, "", re.compile("|".join(known) or "(?!)"))


def _hidden(data: Any, name: object, known: re.Pattern[str]) -> Any:
    if isinstance(data, Mapping):
        return {key: _hidden(value, key, known) for key, value in data.items()}
    if isinstance(data, list | tuple):
        named = zip(data, _names_in(data, name), strict=True)
        return type(data)(_hidden(value, option, known) for value, option in named)
    if _is_secret(name, data):
        return HIDDEN
    if not isinstance(data, str) or name in ("verdict", "check") or _PICTURE.fullmatch(data):
        return data
    text = known.sub(HIDDEN, data)
    for form in _BY_FORM:
        text = form.sub(HIDDEN, text)
    for match in reversed(list(_NAMED.finditer(text))):
        group = 2 if match[2] else 3
        if _is_secret(match[1], match[group]):
            text = text[: match.start(group)] + HIDDEN + text[match.end(group) :]
    return text


def restored(stored: Any, current: Any) -> Any:
    """Return settings from a report, with each hidden value taken from the current ones."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return {key: restored(value, current.get(key)) for key, value in stored.items()}
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return list(map(restored, stored, current))
    is_hidden = isinstance(stored, str) and HIDDEN in stored
    return current if is_hidden and current is not None else stored
