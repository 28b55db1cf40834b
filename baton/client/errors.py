"""The Python API's one public error, and its subclass for failures that are worth a retry."""


class BatonError(Exception):
    """A cluster did not start, could not be reached, or refused or failed a request.

    `status` and `code` are those of the HTTP API, where it gave them.
    """

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class TransientError(BatonError):
    """The fault is not the request's, which may succeed later. `retry_after_s` is how long the server asks to wait."""

    def __init__(
        self, message: str, status: int | None = None, code: str | None = None, retry_after_s: float = 0.0
    ) -> None:
        super().__init__(message, status, code)
        self.retry_after_s = retry_after_s
