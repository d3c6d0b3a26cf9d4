"""kvdepot-s3: the helper for S3, and for the stores that speak its protocol."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from kvdepot.tier_helpers._command import make_parser, serve
from kvdepot.tier_helpers._store import Buffer, Store, StoreError
from kvdepot.v1.tier_helper_pb2 import DescribeStoreResponse, ValueRange

_REQUESTS_AT_ONCE = 64
_MOST_IN_A_DELETE = 1000
_READ_BYTES = 1 << 20

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class _HttpError(StoreError):
    def __init__(self, text: str, status: int, code: str) -> None:
        super().__init__(text)
        self.status, self.code = status, code

    def is_missing_key(self) -> bool:
        return self.status == 404 and self.code != "NoSuchBucket"


class S3(Store):
    def __init__(self, bucket: str, endpoint_url: str | None) -> None:
        import boto3
        from botocore.config import Config

        config = Config(
            connect_timeout=3,
            read_timeout=15,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=2 * _REQUESTS_AT_ONCE,
            # The daemon has its own checksums, and not every store takes the client's.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self._bucket = bucket
        with self._translating():
            self._client = boto3.client("s3", endpoint_url=endpoint_url, config=config)
        self._threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)

    def describe(self, record_prefix: str) -> DescribeStoreResponse:
        # Without the right to list, a missing key would look like a refusal.
        self._call("list_objects_v2", Prefix=record_prefix, MaxKeys=1)
        return DescribeStoreResponse(
            name=f"S3 bucket {self._bucket}",
            wants_packs=True,
            answer_ms=1000,
            warnings=self._warnings(record_prefix),
        )

    def exists(self, keys: Sequence[str]) -> Sequence[bool]:
        return list(self._threads.map(self._exists, keys))

    def get(
        self, buffer: Buffer, ranges: Sequence[ValueRange]
    ) -> Sequence[int | StoreError | None]:
        return self._each(partial(self._get, buffer), ranges)

    def put(
        self, buffer: Buffer, ranges: Sequence[ValueRange], *, replace: bool, keep: bool
    ) -> Sequence[bool | StoreError]:
        return self._each(partial(self._put, buffer, replace), ranges)

    def delete(self, keys: Sequence[str]) -> None:
        for first in range(0, len(keys), _MOST_IN_A_DELETE):
            objects = [{"Key": key} for key in keys[first : first + _MOST_IN_A_DELETE]]
            answer = self._call("delete_objects", Delete={"Objects": objects, "Quiet": True})
            if errors := answer.get("Errors"):
                raise StoreError(f"S3 did not delete {errors[0]}; grant s3:DeleteObject")

    def keys(self, prefix: str) -> Iterator[str]:
        with self._translating():
            paginator = self._client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix):
                yield from (item["Key"] for item in page.get("Contents", ()))

    def _exists(self, key: str) -> bool:
        try:
            self._call("head_object", Key=key)
        except _HttpError as error:
            if error.is_missing_key():
                return False
            raise
        return True

    def _get(self, buffer: Buffer, wanted: ValueRange) -> int | None:
        span = f"bytes={wanted.offset}-{wanted.offset + wanted.bytes - 1}"
        try:
            answer = self._call("get_object", Key=wanted.key, Range=span)
        except _HttpError as error:
            if error.status == 416:  # The value ends before the range starts.
                return 0
            if error.is_missing_key():
                return None
            raise
        target, copied = buffer.part(wanted), 0
        with self._translating():
            for piece in answer["Body"].iter_chunks(_READ_BYTES):
                target[copied : copied + len(piece)] = piece
                copied += len(piece)
        return copied

    def _put(self, buffer: Buffer, replace: bool, value: ValueRange) -> bool:
        condition = {} if replace else {"IfNoneMatch": "*"}
        try:
            self._call("put_object", Key=value.key, Body=bytes(buffer.part(value)), **condition)
        except _HttpError as error:
            if not replace and error.status in (409, 412):  # Another is writing it, or has.
                return False
            raise
        return True

    def _warnings(self, record_prefix: str) -> Iterator[str]:
        expire = f"expire the keys under {record_prefix}, and no others"
        try:
            rules = self._call("get_bucket_lifecycle_configuration").get("Rules", ())
        except _HttpError as error:
            if error.status != 404:
                yield f"does not show its lifecycle rules; see for yourself that they {expire}"
                return
            rules = ()
        prefixes = [
            rule.get("Filter", rule).get("Prefix", "")
            for rule in rules
            if rule["Status"] == "Enabled" and "Days" in rule.get("Expiration", ())
        ]
        if any(record_prefix.removesuffix("records/").startswith(each) for each in prefixes):
            yield f"a lifecycle rule also expires the purge tokens and log; {expire}"
        elif not any(record_prefix.startswith(each) for each in prefixes):
            yield f"it would grow for ever; add a lifecycle rule to {expire}"
        try:
            if self._call("get_bucket_versioning").get("Status") == "Enabled":
                yield "it keeps versions, which `purge --erase` does not delete; use another bucket"
        except _HttpError:
            yield "does not show whether it keeps versions, which `purge --erase` would not delete"

    def _each(
        self, work: Callable[[_Item], _Result], items: Sequence[_Item]
    ) -> list[_Result | StoreError]:
        def attempt(item: _Item) -> _Result | StoreError:
            try:
                return work(item)
            except StoreError as error:
                return error

        return list(self._threads.map(attempt, items))

    def _call(self, operation: str, **arguments: Any) -> Any:
        with self._translating():
            return getattr(self._client, operation)(Bucket=self._bucket, **arguments)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        fix = "check the bucket, the endpoint, the credentials and their rights"
        try:
            yield
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            code = error.response["Error"].get("Code", "")
            raise _HttpError(f"S3: {error}; {fix}", status, code) from error
        except (BotoCoreError, ValueError) as error:
            raise StoreError(f"S3: {error}; {fix}") from error


def main() -> None:
    parser = make_parser("kvdepot-s3", "an S3 bucket")
    parser.epilog = "The credentials and the region come from where the AWS CLI finds them."
    parser.add_argument("--bucket", required=True, help="its name, without s3://")
    parser.add_argument("--endpoint-url", help="for a store other than AWS's")
    options = parser.parse_args()
    if "/" in options.bucket and not options.bucket.startswith("arn:"):
        parser.error("give --bucket only the name, and a folder in it as cluster.key_prefix")
    serve(parser.prog, options.socket, lambda: S3(options.bucket, options.endpoint_url))
