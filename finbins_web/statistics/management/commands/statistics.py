from argparse import ArgumentParser
from typing import Any

from django.utils import timezone

from finbins_web.core.commands import FinBinsCommand, print_lines
from finbins_web.pipeline.cli import get_writable_file
from finbins_web.pipeline.exporters import parse_datetime
from finbins_web.pipeline.selectors import require_current_scheme
from finbins_web.statistics.selectors import compute_flows, compute_totals
from finbins_web.tables.writer import write_table


class Command(FinBinsCommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--out", required=True, help="a .csv, .csv.gz, .xlsx or .parquet file")
        parser.add_argument(
            "--by", default="sector", help="sector (default), or a number of digits; 0 for sections"
        )
        parser.add_argument("--figure", default="size", help="the figure to total (default: size)")
        parser.add_argument(
            "--year",
            type=int,
            choices=range(1900, 2201),
            metavar="YEAR",
            help="that year's returns",
        )
        parser.add_argument("--flows-since", metavar="DATE", help="write flows in place of totals")
        parser.add_argument("--until", metavar="DATE", help="the flows' last day (default: today)")

    def handle(self, *args: Any, **options: Any) -> None:
        output_path, scheme = get_writable_file(options["out"]), require_current_scheme()
        table_options = {name: options[name] for name in ("by", "figure", "year")}
        if options["flows_since"]:
            since, until = parse_datetime(options["flows_since"], end_of_day=False), timezone.now()
            if options["until"]:
                until = parse_datetime(options["until"], end_of_day=True)
            table = compute_flows(scheme, since=since, until=until, **table_options)
        else:
            table = compute_totals(scheme, **table_options)
        write_table([table], output_path)
        print_lines([f"Wrote {output_path}."])
