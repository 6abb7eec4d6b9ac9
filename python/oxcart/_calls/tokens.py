"""A peer's token. No message here may quote it."""

import os

_SHORTEST = 16
_VARIABLE = "OXCART_TOKEN"


def resolve(token: str | bytes | None) -> bytes:
    """The secret without the white space around it, or nothing if there is none."""
    source = "token"
    if token is None:
        source, token = _VARIABLE, os.environ.get(_VARIABLE, "")
        if not token:
            return b""
    if not isinstance(token, str | bytes):
        raise TypeError(f"token must be a str or bytes, not {type(token).__name__}")
    token = token.strip()
    if len(token) < _SHORTEST:
        raise ValueError(
            f"{source} needs {_SHORTEST} characters or more; secrets.token_hex() makes a good one"
        )
    return token if isinstance(token, bytes) else token.encode(errors="surrogateescape")
