"""The main job on ./firms.csv through the library alone, with no database."""

import polars as pl

from classifier import CodeTree, FirmBatch, RegisterCoder
from finbins_web.demo.synthetic import INDUSTRIES


def build_firms(rows: pl.DataFrame) -> FirmBatch:
    return FirmBatch.from_columns(
        rows["firm_id"].to_list(),
        names=rows["name"].to_list(),
        descriptions=rows["description"].fill_null("").to_list(),
        figures={
            column.name: column.cast(float).to_numpy() for column in rows.select("^(q.*|size)$")
        },
    )


rows = pl.read_csv("firms.csv", infer_schema=False)
codes = dict.fromkeys(industry.code for industry in INDUSTRIES)
coded_rows = rows.filter(pl.col("code").is_in(list(codes)))
model = RegisterCoder(tree=CodeTree(codes, {})).fit(
    build_firms(coded_rows), coded_rows["code"].to_list()
)
model.predict_with_diagnostics(
    build_firms(rows), [code if code in codes else None for code in rows["code"]]
)
