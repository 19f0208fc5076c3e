"""The exceptions that bad input can cause."""


class Error(Exception):
    """Bad input. The message is one line that names the cause."""


class BrokenCertificate(Error):
    """An attack changed a prediction that the model had certified."""


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote inside an `Error`."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:300]


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)
