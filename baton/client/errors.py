"""The one error of the Python API."""


class BatonError(Exception):
    """A cluster did not start, could not be reached, or refused or failed a request.

    `status` and `code` are those of the HTTP API, where it gave them.
    """

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
