"""Read and parse JSON request bodies, and serialize responses."""

import json
from typing import Any

import orjson
from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse
from ninja.parser import Parser
from ninja.renderers import BaseRenderer

from finbins_web.api.limits import MAX_BODY_BYTES, MAX_CONTAINER_COUNT
from finbins_web.api.problems import ApiError

MEDIA_TYPE = "application/json"


def read_body(request: HttpRequest) -> bytes:
    """Read a body of firms, which may be larger than `request.body` allows."""
    # A chunked body has no declared length, and is measured after reading.
    length = int(request.META.get("CONTENT_LENGTH") or 0)
    body = request.read(length or -1) if length <= MAX_BODY_BYTES else b""
    if max(length, len(body)) > MAX_BODY_BYTES:
        raise ApiError(413, f"A request holds at most {MAX_BODY_BYTES >> 20} MB. Send it in parts.")
    return body


def parse_json(body: bytes) -> Any:
    """Parse a request body. Raises a 400 if it is not JSON, and a 413 past the container limit."""
    # An empty array takes 3 bytes in JSON and 20 times that in memory.
    limit = MAX_CONTAINER_COUNT
    if len(body) > limit and body.count(b"[") + body.count(b"{") > limit:
        raise ApiError(413, f"A request holds at most {limit:,} objects and lists.")
    # Unlike orjson, this keeps every digit of a long id, and accepts NaN and lone surrogates, so
    # that they affect only the item that holds them.
    try:
        return json.loads(body)
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None
    except ValueError as error:
        cause = f"not JSON: {error}" if body.strip() else "empty"
        raise ApiError(400, f"The body is {cause}. Send JSON, not a form or a file.") from None


def create_json_response(content: Any, status: int = 200, **headers: str) -> HttpResponse:
    """Serialize `content`, which already matches its schema, without validating it again."""
    return HttpResponse(_serialize_json(content), MEDIA_TYPE, status, headers=headers)


def _serialize_json(content: Any) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_UTC_Z)


class JsonCodec(Parser, BaseRenderer):
    """The parser and renderer of the endpoints whose schemas ninja validates."""

    media_type = MEDIA_TYPE

    def parse_body(self, request: HttpRequest) -> Any:
        # Django checks only the declared length, which a chunked body lacks.
        if len(request.body) > settings.DATA_UPLOAD_MAX_MEMORY_SIZE:
            raise RequestDataTooBig
        return parse_json(request.body)

    def render(self, request: HttpRequest, data: Any, *, response_status: int) -> bytes:
        return _serialize_json(data)
