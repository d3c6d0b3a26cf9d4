"""The TierHelper service, over any Store."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from itertools import islice
from typing import TypeVar

import grpc

from kvdepot.tier_helpers._buffers import Buffers
from kvdepot.tier_helpers._store import Buffer, Store, StoreError
from kvdepot.v1 import tier_helper_pb2 as messages

_PAGE_KEYS = 1024
_MOST_LISTINGS = 8

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class _RefusalError(Exception):
    def __init__(self, code: grpc.StatusCode, text: str) -> None:
        super().__init__(text)
        self.code = code


def _rpc(
    method: Callable[["Service", _Request], _Response],
) -> Callable[["Service", _Request, grpc.ServicerContext], _Response]:
    @wraps(method)
    def call(self: "Service", request: _Request, context: grpc.ServicerContext) -> _Response:
        try:
            return method(self, request)
        except (StoreError, _RefusalError) as error:
            code = error.code if isinstance(error, _RefusalError) else grpc.StatusCode.ABORTED
            context.abort(code, str(error))
            raise

    return call


def _fault_in(results: Sequence[object]) -> str:
    """The first of some failures. If there is nothing else, the call fails as a whole."""
    errors = [result for result in results if isinstance(result, StoreError)]
    if errors and len(errors) == len(results):
        raise errors[0]
    return str(errors[0]) if errors else ""


class Service:
    def __init__(self, store: Store, buffers: Buffers) -> None:
        self._store = store
        self._buffers = buffers
        self._listings: dict[str, Iterator[str]] = {}  # By the token of their next page.

    @_rpc
    def Describe(self, request: messages.DescribeStoreRequest) -> messages.DescribeStoreResponse:
        return self._store.describe(request.record_prefix)

    @_rpc
    def Exists(self, request: messages.ExistsRequest) -> messages.ExistsResponse:
        keys = list(request.keys)
        return messages.ExistsResponse(exists=self._store.exists(keys) if keys else [])

    @_rpc
    def Get(self, request: messages.GetValuesRequest) -> messages.GetValuesResponse:
        ranges = list(request.ranges)
        results = self._store.get(self._buffer(request.buffer, ranges), ranges)
        sizes = [result if isinstance(result, int) else -1 for result in results]
        return messages.GetValuesResponse(bytes=sizes, fault=_fault_in(results))

    @_rpc
    def Put(self, request: messages.PutValuesRequest) -> messages.PutValuesResponse:
        ranges = list(request.ranges)
        buffer = self._buffer(request.buffer, ranges)
        results = self._store.put(buffer, ranges, replace=request.replace, keep=request.keep)
        response = messages.PutValuesResponse(fault=_fault_in(results))
        for result in results:
            if isinstance(result, StoreError):
                response.results.append(response.RESULT_FAILED)
            else:
                response.results.append(
                    response.RESULT_WRITTEN if result else response.RESULT_PRESENT
                )
        return response

    @_rpc
    def Delete(self, request: messages.DeleteValuesRequest) -> messages.DeleteValuesResponse:
        self._store.delete(list(request.keys))
        return messages.DeleteValuesResponse()

    @_rpc
    def List(self, request: messages.ListKeysRequest) -> messages.ListKeysResponse:
        token = request.page_token
        listing = self._listings.pop(token, None) if token else self._store.keys(request.prefix)
        if listing is None:
            raise StoreError("it has forgotten a listing that was under way; try again")
        response = messages.ListKeysResponse(keys=islice(listing, _PAGE_KEYS))
        if len(response.keys) == _PAGE_KEYS:
            response.next_page_token = secrets.token_hex()
            self._listings[response.next_page_token] = listing
            for abandoned in list(self._listings)[:-_MOST_LISTINGS]:
                self._listings.pop(abandoned, None)
        return response

    def _buffer(self, buffer_id: bytes, ranges: Sequence[messages.ValueRange]) -> Buffer:
        buffer = self._buffers.find(buffer_id)
        if buffer is None:
            raise _RefusalError(grpc.StatusCode.FAILED_PRECONDITION, "it does not know the buffer")
        if any(not 0 < each.bytes <= len(buffer.view) - each.buffer_offset for each in ranges):
            raise _RefusalError(
                grpc.StatusCode.INVALID_ARGUMENT, "a range is empty, or not in the buffer"
            )
        return buffer
