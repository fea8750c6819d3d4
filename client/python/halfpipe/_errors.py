"""What a failed call raises."""

from typing import Any

import grpc


class Error(Exception):
    """A call that the server refused or failed, or that did not reach it.

    `code` is the gRPC status, and `message` the server's text, with its caret under a fault in the
    program. `request_id` finds the call in the server's log, and is empty if it never got there.
    """

    __module__ = "halfpipe"  # For tracebacks.

    def __init__(self, code: grpc.StatusCode, message: str, request_id: str = "") -> None:
        super().__init__(f"{code.name}: {message}")
        self.code = code
        self.message = message
        self.request_id = request_id

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message, self.request_id), self.__dict__


class RestartError(Error):
    """Another server process now answers at the address. The call did nothing."""

    __module__ = "halfpipe"


def amended(error: Error, message: str) -> Error:
    return type(error)(error.code, message, error.request_id)


def malformed_reply(problem: str) -> Error:
    return Error(grpc.StatusCode.INTERNAL, f"the server's reply is malformed: {problem}")
