import gzip
import os
import subprocess
import sys

import xlsxwriter

from finbins_web.tables.limits import MAX_FILE_BYTES, MB

READ_WITH_MEMORY_LIMIT = """
import resource, sys
from finbins_web.core.exceptions import FinBinsError
from finbins_web.tables.schema import Column, FileSchema, TextType
from finbins_web.tables.reader import open_table

resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))
for name in sys.argv[1:]:
    try:
        with open_table(name, FileSchema([Column("name", TextType())], has_features=True)) as table:
            list(table.iter_batches())
    except FinBinsError as error:
        print(error)
"""


def test_reader_rejects_oversized_files_within_512_mb(tmp_path):
    for name, size in (("large", MAX_FILE_BYTES + 1), ("one-line", 1024 * MB)):
        (tmp_path / name).write_text("name\n" + "x" * 2 * MB)
        os.truncate(tmp_path / name, size)
    (tmp_path / "compressed").write_bytes(gzip.compress(b"name\n" * MB) * 120)
    (tmp_path / "wide").write_text(",".join(["name", *map(str, range(100_000))]) + "\n1\n")
    (tmp_path / "long_text").write_text("name\n" + "x" * 1001)
    with xlsxwriter.Workbook(tmp_path / "far") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "name")
        sheet.write("XFD1000000", "stray")
    causes = {
        "large": "limit of 4,096 MB",
        "one-line": "a line of over 1,000,000 characters",
        "compressed": "unpacked, is over the limit",
        "wide": "100,001 columns",
        "long_text": "The limit is 1,000",
        "far": "reaches XFD1000000",
    }
    environment = os.environ | {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", READ_WITH_MEMORY_LIMIT, *causes]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    for cause, message in zip(causes.values(), output.splitlines(), strict=True):
        assert cause in message
