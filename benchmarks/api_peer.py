"""The peer for the API: FastAPI serving fastText, written to be as fast as they allow.

The handler is async, so no thread is involved, and orjson serializes the response without FastAPI's
encoder. It checks no token and applies no rate limit.
"""

import os
import re
import unicodedata
from pathlib import Path

import fasttext
import orjson
from fastapi import FastAPI, Response
from pydantic import BaseModel

LABEL_PREFIX = "__label__"


class PeerFirm(BaseModel):
    firm_id: str
    description: str


class PeerRequest(BaseModel):
    firms: list[PeerFirm]


def normalize_text(text: str) -> str:
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return " ".join(re.findall("[a-z0-9]+", ascii_text.lower()))


def train_model(
    texts: list[str], codes: list[str], titles: dict[str, str], directory: Path
) -> None:
    """Train for two epochs. More would raise its accuracy, but not its prediction speed."""
    lines = [
        f"{LABEL_PREFIX}{code} {normalize_text(text)}\n"
        for text, code in zip(texts, codes, strict=True)
    ]
    (directory / "peer.txt").write_text("".join(lines))
    parameters = {"dim": 100, "minn": 3, "maxn": 6, "wordNgrams": 2, "bucket": 500_000}
    model = fasttext.train_supervised(
        str(directory / "peer.txt"), **parameters, lr=1.0, epoch=2, thread=1, verbose=0
    )
    model.save_model(str(directory / "peer.bin"))
    (directory / "titles.json").write_bytes(orjson.dumps(titles))


def create_app() -> FastAPI:
    directory = Path(os.environ["PEER_DIRECTORY"])
    model = fasttext.load_model(str(directory / "peer.bin"))
    titles = orjson.loads((directory / "titles.json").read_bytes())
    codes_by_label = {label: label.removeprefix(LABEL_PREFIX) for label in model.labels}
    app = FastAPI()

    @app.post("/api/v1/suggestions")
    async def suggest_codes(body: PeerRequest) -> Response:
        top_labels, probabilities = model.predict(
            [normalize_text(firm.description) for firm in body.firms], k=5
        )
        results = [
            {
                "firm_id": firm.firm_id,
                "suggestions": [
                    {
                        "code": codes_by_label[label],
                        "title": titles.get(codes_by_label[label]),
                        "probability": probability,
                    }
                    for label, probability in zip(labels, row.tolist(), strict=True)
                ],
            }
            for firm, labels, row in zip(body.firms, top_labels, probabilities, strict=True)
        ]
        return Response(orjson.dumps({"results": results}), media_type="application/json")

    return app
