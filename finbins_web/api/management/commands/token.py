"""`finbins token`: issue or revoke a client's API tokens."""

import time
from argparse import ArgumentParser
from typing import Any

from django.template.defaultfilters import pluralize

from finbins_web.api import limits
from finbins_web.api.auth import DEFAULT_SCOPES, SCOPES, issue_token, revoke_tokens
from finbins_web.api.models import Token
from finbins_web.core.commands import FinBinsCommand
from finbins_web.core.exceptions import FinBinsError


class Command(FinBinsCommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME", help="the client, as history will name it")
        parser.add_argument(
            "--scope",
            action="append",
            default=[],
            help=f"any of {', '.join(SCOPES)}; may be repeated "
            f"(default: {', '.join(DEFAULT_SCOPES)})",
        )
        default_rate = Token._meta.get_field("rate").default
        parser.add_argument(
            "--rate", type=int, help=f"requests a minute (default: {default_rate:,})"
        )
        parser.add_argument("--revoke", action="store_true", help="revoke every token of NAME")

    def handle(self, *args: Any, **options: Any) -> None:
        name = options["name"].strip()
        if not options["revoke"]:
            scopes = [scope.strip() for value in options["scope"] for scope in value.split(",")]
            self.stdout.write(issue_token(name=name, scopes=scopes, rate=options["rate"]))
            return
        if options["scope"] or options["rate"] is not None:
            raise FinBinsError("--revoke takes a name alone, and revokes all of its tokens.")
        revoked_count = revoke_tokens(tokens=Token.objects.filter(name=name))
        if not revoked_count:
            raise FinBinsError(f'"{name}" has no token in use.')
        # Wait until the tokens have expired from the cache of every web process.
        time.sleep(limits.CACHE_TTL)
        self.stdout.write(f"Revoked {revoked_count} token{pluralize(revoked_count)} of {name}.")
