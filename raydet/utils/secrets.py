"""A password in a URI is used, and goes nowhere else. Whatever is written, sent or printed passes through here."""

import re
from typing import Any
from urllib.parse import quote

# A password may hold a slash, as AWS's secrets do, or an @. `host:9000/a@2x.png` has none.
_LOGIN = re.compile(r"""(?<=://)([^\s/:@"]{0,300}):(?!\d+[/?])([^\s"]{0,2000}?)@(?![^\s/"]*@)""")
_TOKEN_AS_USER = re.compile(r"""\b(https?://)[^\s/:@"]+@""")
_SECRET_WORD = r"[\w-]*(?:password|passwd|secret|token|signature|credential|api[_-]?key|access[_-]?key)[\w-]*|sig|pwd"
_IN_QUERY = re.compile(rf"""([?&](?:{_SECRET_WORD})=)[^&\s"']+""", re.IGNORECASE)
_SECRET_ARGUMENT = re.compile(
    r"(^|_)(password|passwd|secret|api_?key|(secret|access)_key)$|^((auth|access|api|hf)_)?token$"
)


def redact(text: str) -> str:
    """The text with the login of each URI left out, so that the URI still works where the machine has its own."""
    if "://" not in text:
        return text
    return _IN_QUERY.sub(r"\1***", _TOKEN_AS_USER.sub(r"\1", _LOGIN.sub("", text)))


def redact_all(value: Any) -> Any:
    """A copy of plain values, with every text redacted."""
    if isinstance(value, dict):
        return {redact_all(key): redact_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_all(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def is_secret_argument(name: str) -> bool:
    """Such as `api_key` or `password`, beside a logger's `target`."""
    return bool(_SECRET_ARGUMENT.search(name.lower()))


def with_escaped_login(uri: str) -> str:
    """A secret is usually pasted as it is, and its slashes would be taken for those of the path."""
    if "@" not in uri:
        return uri
    return _LOGIN.sub(lambda login: f"{login[1]}:{quote(login[2], safe='%')}@", uri, count=1)


def lend_login(value: Any, uri: str) -> Any:
    """A copy of plain values, in which the URIs of `uri`'s own bucket have its login."""
    if isinstance(value, dict):
        return {key: lend_login(item, uri) for key, item in value.items()}
    if isinstance(value, list):
        return [lend_login(item, uri) for item in value]
    root = "/".join(with_escaped_login(uri).split("/")[:3]) + "/"
    return (
        root + value.removeprefix(redact(root)) if isinstance(value, str) and value.startswith(redact(root)) else value
    )
