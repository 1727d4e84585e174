import secrets
from argparse import ArgumentParser
from typing import Any

from django.contrib.auth.models import Group, User
from django.core.exceptions import ValidationError
from django.db import transaction

from finbins_web.accounts.groups import GROUP_NAMES
from finbins_web.core.commands import FinBinsCommand
from finbins_web.core.exceptions import InvalidInputError


class Command(FinBinsCommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name", metavar="NAME")
        parser.add_argument(
            "--group", action="append", choices=GROUP_NAMES, required=True, help="may be repeated"
        )
        parser.add_argument("--email", help="where alerts for supervisors go")

    @transaction.atomic
    def handle(self, *args: Any, **options: Any) -> None:
        user = User.objects.filter(username=options["name"]).first()
        password = None if user else secrets.token_urlsafe(12)
        if not user:
            user = User(username=options["name"], is_staff=True)
            user.set_password(password)
        user.email = options["email"] or user.email
        try:
            user.full_clean()
        except ValidationError as error:
            raise InvalidInputError(" ".join(error.messages)) from error
        user.save()
        user.groups.set(Group.objects.filter(name__in=options["group"]))
        self.stdout.write(f"{user} is in: {', '.join(options['group'])}")
        if password:
            self.stdout.write(f"Password: {password}")
