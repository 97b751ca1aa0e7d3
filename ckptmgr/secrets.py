"""Keeps credentials out of errors, logs and files."""

import re
from collections.abc import Iterable
from typing import TypeVar
from urllib.parse import unquote

T = TypeVar("T")

MASK = "***"

# What follows a URL's scheme. `pathlib.Path` leaves only one of the two slashes.
_URL = re.compile(r"(?<=\w\w):(//?)((?:(?!://)\S)+)")
_BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs", "az")  # which have no ports
_USER_AND_COLON = re.compile(r"(?!\[)[^/:]*:(?!:)")
_HOST_AND_PORT = re.compile(r"[^/:@]*:[0-9]{1,5}/")
_SURE_HOST = re.compile(r"@(?:localhost|[\w-]+(?:\.[\w-]+)+|[\w-]+:[0-9]+)(?::[0-9]+)?/")
_URL_PARAMETER = re.compile(
    r"([?&#;][\w-]*(?:signature|sig|token|credential|key|keyid|secret|passw(?:or)?d|pwd)=)"
    r"[^&\s'\"]+",
    re.I,
)

_SECRET_NAME = re.compile(
    r"secret(?!ar|e|io|iv|or)|passw(or)?d|passphrase|credential|authorization|connection_?string"
    r"|^key$|(^|_)(pwd|token)$|(api|access|auth|hf)token$|(db|smtp|proxy)_pass$"
    r"|(api|access|private|account|auth|license|wandb|openai|aws|customer|encryption)_?key"
)
# Each of those names has one of these, so a long list of other texts is passed over quickly.
_HINT = re.compile(r"secret|pass|credential|auth|connection|key|pwd|token")
_VOCABULARY_TOKEN = re.compile(r"(^|_)(bos|cls|end|eos|image|mask|pad|sep|start|stop|unk)_token$")
_SERVICE_TOKEN = re.compile(r"(^|_)(hf|hub|api|auth|access|session|wandb|github)_token$")

_FLAG = re.compile(r"--?(?!no[-_])[A-Za-z][\w.-]*")
_SETTING = re.compile(
    r"""(?<![\w./-]) (?P<name> [\w.-]++ )
    (?: (?P<assigned> = | \\?["']\s*:\s*(?=\\?["']) )  # token=..., "token": "..."
      | (?P<described> [ \t]*[:=][ \t]* )  # api_key: ..., api_key = ...
      | (?P<followed> ["'],\s* | (?:\s|\\\n)+ )  # --token ..., ["--token", ...]
    )""",
    re.X,
)
_VALUE = re.compile(
    r"""(?:(?:Bearer|Basic|Token)\ )?
    (?: \\?"(?P<double>[^"]*?)\\?" | '(?P<single>[^']*)'
      | (?P<bare>\S*[^\s"',)\]}]) )""",
    re.X,
)
# What may follow a secret's name and is no secret: a switch's value, a word of a sentence, a
# variable, a template's field, a token of a vocabulary, or a count.
_NO_SECRET = re.compile(
    r"(?i:true|false|none|null|and|as|flag|for|if|in|instead|is|on|option|or|the|to|when|with|)"
    r"|\$\{?[A-Z_]+\}?|\{\w*\}?|<[^<>]*>|\[[A-Z]+\]?|[0-9]{1,3}|\*\*\*.*"
)
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z]{34}|gh[opsu]_[A-Za-z0-9]{36}|glpat-[\w-]{20,}"
    r"|sk-(?:ant-|proj-)[\w-]{40,}|sk-[A-Za-z0-9]{32,})\b"
)


def names_a_secret(name: str) -> bool:
    """Tell whether a setting with this name is likely to hold a credential."""
    words = _snake_case(name)
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY_TOKEN.search(words)


def mask_urls(text: str) -> str:
    """Return `text` without the logins and signatures of any URLs in it."""
    if ":/" not in text:
        return text
    text = _URL.sub(_mask_login, text)
    return _URL_PARAMETER.sub(rf"\1{MASK}", text)


def login_in(url: str) -> str:
    """Return the `user:password` before a URL's host, or an empty string."""
    match = _URL.search(url)
    return _login(match) if match else ""


def without_secrets(text: str, known: Iterable[str]) -> str:
    """Return `text` with each of the `known` secrets masked, bar any too short to be told apart."""
    for secret in known:
        if len(secret) > 3:
            text = text.replace(secret, MASK)
    return text


def without_password(text: str, url: str) -> str:
    """Return `text` without the password in `url`, which a store may quote by itself."""
    password = login_in(url).partition(":")[2]
    return without_secrets(text, [password, unquote(password)])


def mask_text(text: str) -> str:
    """Return a user's text, such as a command line, without the credentials in it."""
    text = _KNOWN_TOKEN.sub(MASK, mask_urls(text))
    if not _HINT.search(text.lower()):
        return text
    pieces = []
    done = 0
    for setting in _SETTING.finditer(text):
        if setting.start() < done or not _introduces_a_secret(setting):
            continue
        value = _VALUE.match(text, setting.end())
        if value is None:
            continue
        start, end = value.span(value.lastgroup or 0)
        is_next_flag = setting["followed"] and text.startswith("-", start)
        if not (is_next_flag or _NO_SECRET.fullmatch(text, start, end)):
            pieces += [text[done:start], MASK]
            done = end
    return "".join(pieces) + text[done:]


def mask_words(words: Iterable[T]) -> list[T | str]:
    """Return a list such as `sys.argv` without the credentials in it."""
    masked: list[T | str] = []
    is_secret = False
    for position, word in enumerate(words):
        if is_secret and _may_be_secret(word):
            masked.append(MASK)
        elif isinstance(word, str):
            masked.append(_mask_word(word))
        else:
            masked.append(word)
        is_secret = isinstance(word, str) and _names_the_next_word(word, position)
    return masked


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()


def _mask_login(url: re.Match[str]) -> str:
    slashes, rest = url.groups()
    login = _login(url)
    if not login:
        return url[0]
    return f":{slashes}{MASK}{rest.removeprefix(login)}"


def _login(url: re.Match[str]) -> str:
    """Return a URL's login. A password may hold a raw `/` or `@`, and so may a path."""
    slashes, rest = url.groups()
    authority = rest.partition("/")[0]
    has_ports = not url.string.endswith(_BUCKET_SCHEMES, 0, url.start())
    if _USER_AND_COLON.match(rest) and not (has_ports and _HOST_AND_PORT.match(rest)):
        host = _SURE_HOST.search(rest)
        return rest[: host.start()] if host else rest.rpartition("@")[0]
    return authority.rpartition("@")[0] if slashes == "//" else ""


def _is_secret_option(name: str) -> bool:
    """Tell whether a name on a command line, such as `--hf-token` or `wandb.key`, is a secret's."""
    if name == "key":  # as in "key=value"
        return False
    bare = name.lstrip("-+")
    return names_a_secret(bare) or names_a_secret(bare.rpartition(".")[2])


def _is_surely_secret(name: str) -> bool:
    """Tell whether a name is a secret's, and could not be a word of a sentence or a label."""
    words = _snake_case(name)
    if words.endswith("token"):
        return bool(_SERVICE_TOKEN.search(words))
    return words == "authorization" or ("_" in words.strip("_") and names_a_secret(name))


def _is_secret_flag(word: str) -> bool:
    return bool(_FLAG.fullmatch(word)) and _is_secret_option(word)


def _introduces_a_secret(setting: re.Match[str]) -> bool:
    if setting["assigned"]:
        return _is_secret_option(setting["name"])
    if setting["described"]:
        return _is_surely_secret(setting["name"])
    return _is_secret_flag(setting["name"])


def _names_the_next_word(word: str, position: int) -> bool:
    if not _HINT.search(word.lower()):
        return False
    if _is_secret_flag(word):
        return True
    # yacs takes its overrides as a flat list of names and values.
    is_name = position % 2 == 0 and re.fullmatch(r"\w[\w.-]*", word)
    return bool(is_name) and _is_surely_secret(word)


def _may_be_secret(word: object) -> bool:
    if isinstance(word, str):
        return not (word.startswith("-") or _NO_SECRET.fullmatch(word))
    return isinstance(word, int | float) and not isinstance(word, bool)


def _mask_word(word: str) -> str:
    name, equals, value = word.partition("=")
    # The shell has removed any quotes, so the whole rest of the word is the value.
    if equals and re.fullmatch(r"[\w.+-]+", name) and _is_secret_option(name):
        return word if _NO_SECRET.fullmatch(value) else f"{name}={MASK}"
    return mask_text(word)
