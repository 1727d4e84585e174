"""Convert exceptions to RFC 9457 problem responses."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import orjson
from django.core.exceptions import BadRequest, RequestDataTooBig, SuspiciousOperation
from django.db import DataError, InterfaceError, OperationalError
from django.db.models import Model, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from ninja.errors import HttpError, ValidationError

from finbins_web.core.exceptions import FinBinsError

MEDIA_TYPE = "application/problem+json"
_MAX_FIELD_ERRORS = 20
_MAX_DETAIL_LENGTH = 2000

logger = logging.getLogger(__name__)


class ApiError(Exception):
    """An error in a request or in one of its items, with its HTTP `status`."""

    def __init__(
        self,
        status: int,
        detail: str,
        *,
        errors: Sequence[Mapping[str, str]] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(detail)
        self.detail = sanitize_text(detail)
        self.status, self.errors, self.headers = status, list(errors), dict(headers or {})

    @classmethod
    def from_field_errors(cls, *field_errors: tuple[str, str]) -> ApiError:
        """Return a 422 that lists the first `field_errors`, which are (field, cause) pairs."""
        errors = [
            {"field": sanitize_text(field), "detail": sanitize_text(cause)}
            for field, cause in field_errors[:_MAX_FIELD_ERRORS]
        ]
        messages = [": ".join(filter(None, error.values())).rstrip(".") + "." for error in errors]
        return cls(422, " ".join(messages), errors=errors)

    def to_json(self) -> dict[str, Any]:
        title = HTTPStatus(self.status).phrase
        body = {"type": "about:blank", "title": title, "status": self.status, "detail": self.detail}
        return body | {"errors": self.errors} if self.errors else body

    def to_response(self) -> HttpResponse:
        content = orjson.dumps(self.to_json())
        return HttpResponse(content, MEDIA_TYPE, self.status, headers=self.headers)


def get_first_or_404[Row: Model](queryset: QuerySet[Row], description: str) -> Row:
    """Return the first row of `queryset`, or raise a 404 that names `description`."""
    if not (row := queryset.first()):
        raise ApiError(404, f"There is no {description}.")
    return row


def sanitize_text(text: str) -> str:
    """Truncate `text`, and escape NULs and lone surrogates, which PostgreSQL and JSON reject."""
    return text[:_MAX_DETAIL_LENGTH].replace("\0", "\\0").encode(errors="backslashreplace").decode()


def handle_exception(request: HttpRequest, error: Any) -> HttpResponse:
    """Return the problem response for `error`. This is ninja's handler for every exception."""
    return _to_api_error(error).to_response()


def _to_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case FinBinsError():
            return ApiError(422, str(error))
        case ValidationError():
            return ApiError.from_field_errors(
                *((_format_location(item["loc"]), item["msg"]) for item in error.errors)
            )
        # ninja wraps any exception that the body parser raises.
        case HttpError(__cause__=ApiError() | RequestDataTooBig() as cause):
            return _to_api_error(cause)
        case HttpError():
            return ApiError(error.status_code, str(error))
        case Http404():
            return ApiError(404, str(error) or "There is nothing here.")
        case RequestDataTooBig():
            return ApiError(413, "This endpoint takes at most 2.5 MB. Send the request in parts.")
        case SuspiciousOperation() | BadRequest():
            return ApiError(400, "The request is malformed.")
        case DataError() | UnicodeEncodeError():
            logger.warning("A request held a value that cannot be stored", exc_info=error)
            return ApiError(422, "A value is out of range, or holds a character that is not text.")
        case OperationalError() | InterfaceError():
            logger.error("The database did not answer an API request: %s", error)
            detail = "The database is busy or down. Send the request again shortly."
            return ApiError(503, detail, headers={"Retry-After": "5"})
    logger.error("An API request failed", exc_info=error)
    return ApiError(500, "FinBins failed, and its log says why. It is safe to send this again.")


def _format_location(location: Sequence[object]) -> str:
    """Return a field's dotted path, without ninja's prefix: "query", or "body" and an argument."""
    return ".".join(map(str, location[2 if location[0] == "body" else 1 :] or location[:1]))
