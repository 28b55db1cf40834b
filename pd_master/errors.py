"""The errors that a request can end with. The HTTP status says whether the client or the server is at fault."""

from baton_common.protocol.messages import AttemptFailed


class RequestError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param


def invalid(param: str | None, problem: str, code: str = "invalid_value") -> RequestError:
    return RequestError(400, code, f"{param}: {problem}" if param else problem, param)


def unenforceable(param: str | None, reason: str) -> RequestError:
    """Refuses a grammar or schema. `reason` is llguidance's message, which names the keyword and may span lines."""
    return invalid(param, f"Baton cannot enforce this: {' '.join(reason.split())}", "unsupported_grammar")


def error_from_failure(failure: AttemptFailed) -> RequestError:
    match failure.cause:
        case "grammar":
            return unenforceable(None, failure.reason)
        case "media":
            return invalid(None, f"The attached media is too large for the node: {failure.reason}.", "invalid_media")
        case "request":
            return invalid(None, f"The backend refused this request: {failure.reason}.", "backend_refused")
    return RequestError(500, "generation_failed", f"Generation failed: {failure.reason}.")


def unavailable(message: str) -> RequestError:
    return RequestError(503, "no_node_available", message)


def shutting_down() -> RequestError:
    return RequestError(503, "shutting_down", "This master is shutting down.")
