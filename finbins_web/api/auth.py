"""Issue and revoke API tokens, and authenticate requests by them."""

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.db.models import QuerySet
from django.db.models.functions import Now
from django.http import HttpRequest, HttpResponse
from ninja.security import HttpBearer

from finbins_web.api import limits
from finbins_web.api.models import Token
from finbins_web.api.problems import ApiError, handle_exception
from finbins_web.api.throttling import rate_limiter
from finbins_web.core.exceptions import ConflictError, FinBinsError

SCOPES = ("jobs", "metrics", "read", "suggest", "write")
DEFAULT_SCOPES = ("read", "suggest", "write")

type View = Callable[..., HttpResponse]

# By digest: each token, and the `time.monotonic` at which it must be read again.
_token_cache: dict[str, tuple[Token, float]] = {}


def issue_token(
    *,
    name: str,
    scopes: Sequence[str] = (),
    rate: int | None = None,
    form_id: UUID | None = None,
) -> str:
    """Create a token for the client `name` and return its secret, which is not stored.

    Empty `scopes` means `DEFAULT_SCOPES`. `rate` is in requests per minute. `form_id` identifies
    one rendering of the admin's form; a second call with it raises `ConflictError`.
    """
    if unknown_scopes := sorted(set(scopes) - set(SCOPES)):
        raise FinBinsError(
            f'"{unknown_scopes[0]}" is not a scope. Choose from: {", ".join(SCOPES)}.'
        )
    if rate is not None and rate < 1:
        raise FinBinsError(f"The rate is {rate}. Allow at least one request a minute.")
    secret = f"finbins_{secrets.token_hex(32)}"
    token = Token(
        name=name.strip(),
        digest=_compute_digest(secret),
        suffix=secret[-4:],
        scopes=sorted(set(scopes or DEFAULT_SCOPES)),
        form_id=form_id,
    )
    if rate:
        token.rate = rate
    try:
        token.full_clean(validate_unique=False)
    except ValidationError as error:
        causes = [
            " ".join([f"{field}:", *messages]) for field, messages in error.message_dict.items()
        ]
        raise FinBinsError(" ".join(causes)) from error
    try:
        with transaction.atomic():
            token.save()
    except IntegrityError:
        raise ConflictError(
            f"This form already created the token {Token.objects.get(form_id=form_id)}, which "
            "cannot be shown again. If you did not copy it, revoke it and add another."
        ) from None
    return secret


def revoke_tokens(*, tokens: QuerySet[Token]) -> int:
    """Revoke those of `tokens` that are active, and return their count."""
    return tokens.filter(revoked_at=None).update(revoked_at=Now())


class Bearer(HttpBearer):
    """An endpoint's `auth`: it accepts a token that is within its rate and has any of `scopes`.

    The class name is the public name of the security scheme in OpenAPI.
    """

    def __init__(self, *scopes: str) -> None:
        assert set(scopes) <= set(SCOPES)
        self.scopes = scopes
        super().__init__()

    def __call__(self, request: HttpRequest) -> Token:
        auth_scheme, _, secret = request.META.get("HTTP_AUTHORIZATION", "").partition(" ")
        if auth_scheme.lower() != "bearer":
            raise UnauthorizedError("Send a token in the header: Authorization: Bearer TOKEN")
        return self.authenticate(request, secret.strip())

    def authenticate(self, request: HttpRequest, token: str) -> Token:
        stored_token = _get_active_token(_compute_digest(token))
        rate_limiter.charge_request(stored_token)
        if set(self.scopes).isdisjoint(stored_token.scopes):
            raise ApiError(403, f"This token lacks the scope {' or '.join(self.scopes)}.")
        return stored_token


class UnauthorizedError(ApiError):
    def __init__(self, detail: str) -> None:
        super().__init__(401, detail, headers={"WWW-Authenticate": "Bearer"})


def get_request_token(request: HttpRequest) -> Token:
    """Return the token that ninja authenticated for `request`."""
    return request.auth  # type: ignore[attr-defined]


def require_token(*scopes: str) -> Callable[[View], View]:
    """Return a decorator that applies `Bearer(*scopes)` to a plain Django view."""
    bearer = Bearer(*scopes)

    def decorate_view(view: View) -> View:
        @wraps(view)
        def call_view(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
            try:
                bearer(request)
                return view(request, *args, **kwargs)
            except Exception as error:
                return handle_exception(request, error)

        return call_view

    return decorate_view


def _get_active_token(digest: str) -> Token:
    now = time.monotonic()  # Before the query, so that a slow query cannot extend the TTL.
    if (cached := _token_cache.get(digest)) and now < cached[1]:
        return cached[0]
    token = Token.objects.filter(digest=digest, revoked_at=None).first()
    if not token:
        raise UnauthorizedError("This token is unknown or revoked.")
    _token_cache[digest] = token, now + limits.CACHE_TTL
    return token


def _compute_digest(secret: str) -> str:
    # A slow hash would only protect guessable secrets. These have 256 random bits.
    return hashlib.sha256(secret.encode()).hexdigest()
