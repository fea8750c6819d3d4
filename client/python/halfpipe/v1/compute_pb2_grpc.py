"""The stub and the servicer of ComputeService, under the names that `protoc` gives them."""

from typing import TYPE_CHECKING, Any, NoReturn

import grpc
from halfpipe.v1 import compute_pb2

_SERVICE = compute_pb2.DESCRIPTOR.services_by_name["ComputeService"]


def _types(method: Any) -> tuple[Any, Any]:
    names = method.input_type.name, method.output_type.name
    return getattr(compute_pb2, names[0]), getattr(compute_pb2, names[1])


def _kind(method: Any) -> str:
    return "stream_stream" if method.name == "RunStream" else "unary_unary"


class ComputeServiceStub:
    def __init__(self, channel: Any) -> None:
        for method in _SERVICE.methods:
            request, response = _types(method)
            call = getattr(channel, _kind(method))(
                f"/{_SERVICE.full_name}/{method.name}",
                request_serializer=request.SerializeToString,
                response_deserializer=response.FromString,
                _registered_method=True,
            )
            setattr(self, method.name, call)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class ComputeServiceServicer:
    """The base of a mock or a proxy. What a subclass leaves out answers UNIMPLEMENTED."""

    def _unimplemented(self, request: Any, context: Any) -> NoReturn:
        context.set_code(grpc.StatusCode.UNIMPLEMENTED)
        raise NotImplementedError

    Run = RunStream = Explain = ListTensors = DeleteTensors = GetServerInfo = _unimplemented


def add_ComputeServiceServicer_to_server(servicer: Any, server: Any) -> None:
    handlers = {}
    for method in _SERVICE.methods:
        request, response = _types(method)
        handlers[method.name] = getattr(grpc, f"{_kind(method)}_rpc_method_handler")(
            getattr(servicer, method.name), request.FromString, response.SerializeToString
        )
    service = grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)
    server.add_generic_rpc_handlers([service])
