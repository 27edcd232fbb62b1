"""The error that users are meant to read."""


class UnswayedError(ValueError):
    """Bad input. The message names the cause and the fix, so it needs no traceback."""


def require(condition: object, message: str) -> None:
    """Raise an `UnswayedError` unless the condition holds."""
    if not condition:
        raise UnswayedError(message)
