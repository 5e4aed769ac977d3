"""Keeps the machine out of a pack: paths, user and host names, and credentials."""

import getpass
import os
import re
import socket
from collections import Counter
from pathlib import Path
from typing import Any

SECRET = r"password|passwd|secret|token|credential|api_?key|access_?key|private_?key"
HIDDEN = "[hidden]"

# Everyday words that identify nobody. Replacing them would only corrupt results.
_ANONYMOUS = {"admin", "data", "guest", "lab", "localhost", "postgres", "root", "runner", "test", "user", "worker"}
_LOGIN = re.compile(r"""(?<=://)[^\s/@:]*(?::[^\s'"<>]*)?@[^\s/'"<>&]*""")
_SERVER = re.compile(r"\b((?:amqps?|mysql|postgres[\w+]*|rediss?|s3|tcp|tls)://)[\w.:-]+")
_ASSIGNED_SECRET = re.compile(rf"(?i)((?:{SECRET})\w*=)[^\s&;,'\"()]+")
_FOLDERS = re.compile(r"(?:(?<=://)|(?<=:///)|(?<![\w.</~)\]}*…]))~?(?:/[\w.@+~-]+)+/(?=[\w.])")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class Scrubber:
    """Paths keep their last part, which says what the file was and not whose.

    Checks compare values, so equal ones stay equal and different ones stay different. A second value that would be kept
    as an earlier one is numbered where it was cut: /shop/list is kept as …/list, and then /blog/list as (2)…/list.
    """

    def __init__(self) -> None:
        secrets = [value for name, value in os.environ.items() if re.search(SECRET, name, re.I) and len(value) >= 8]
        # A number under such a name is a count of tokens, and would be found in every result.
        self._secrets = sorted((value for value in secrets if not value.isdigit()), key=len, reverse=True)
        # Matched literally, since these may hold spaces, where a path in running text would seem to end.
        self._folders = [str(folder) for folder in (Path.cwd(), Path.home()) if len(folder.parts) > 2]
        host = socket.gethostname()
        names = {host: "[host]", host.partition(".")[0]: "[host]", getpass.getuser(): "[user]"}
        self._names = {name: mark for name, mark in names.items() if len(name) > 2 and name not in _ANONYMOUS}
        self._aliases: dict[str, str] = {}
        self._uses: Counter[str] = Counter()

    def prose(self, text: str) -> str:
        """For what an author wrote, where a word that happens to be the user's name is only a word."""
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        text = _SERVER.sub(rf"\1{HIDDEN}", _LOGIN.sub(HIDDEN, _COLOUR.sub("", text)))
        for folder in self._folders:
            text = re.sub(rf"(?<![\w.]){re.escape(folder)}(?![\w.-])(?:(?:/[\w.@+~-]+)*(?=/))?", "…", text)
        return _FOLDERS.sub("…/", text)

    def text(self, text: str) -> str:
        text = _ASSIGNED_SECRET.sub(rf"\1{HIDDEN}", self.prose(text))
        for name, mark in self._names.items():
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", mark, text)
        return text

    def parameters(self, parameters: dict[str, Any], *, private: bool) -> Any:
        return self.value(_without_folders(parameters, private))

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._field(str(key), item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.value(item) for item in value)
        return self._kept(value, self.text(value)) if isinstance(value, str) else value

    def _field(self, name: str, value: Any) -> Any:
        is_secret = value and isinstance(value, str) and re.search(SECRET, name, re.I)
        return self._kept(value, HIDDEN) if is_secret else self.value(value)

    def _kept(self, original: str, scrubbed: str) -> str:
        if original not in self._aliases:
            alias = scrubbed
            while self._uses[alias]:
                cut = next((n for n, letter in enumerate(scrubbed) if not original.startswith(letter, n)), 0)
                self._uses[scrubbed] += 1
                alias = f"{scrubbed[:cut]}({self._uses[scrubbed]}){scrubbed[cut:]}"
            self._uses[alias] += 1
            self._aliases[original] = alias
        return self._aliases[original]


def _without_folders(value: Any, private: bool) -> Any:
    """A parameter is a whole path or address, so its end is known even if it holds spaces.

    A relative path looks like Europe/Berlin or broken/NAME, and is cut only in a private run. There a folder's own name
    goes too.
    """
    if isinstance(value, dict):
        return {key: _without_folders(item, private) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_folders(item, private) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if "://" in value:
        return f"{value.partition('://')[0]}://{HIDDEN}"
    if private and (value.endswith("/") or os.path.isdir(os.path.expanduser(value))):  # noqa: PTH111, PTH112 (never raise)
        return "…/"
    is_path = "/" in value if private else value.startswith(("/", "~"))
    return f"…/{Path(value).name}" if is_path else value
