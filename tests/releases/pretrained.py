"""A synthetic stand-in for the pretrained transformer: 256 word pieces in 8 dimensions."""

import json
import re
from collections import Counter
from string import ascii_lowercase

import numpy as np

PIECE_COUNT, DIMENSION_COUNT = 256, 8
ONNX_FLOAT, ONNX_INT64 = 1, 7


def encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_message(*fields):
    """Serialize `(field number, int | str | bytes)` pairs in the Protocol Buffers wire format."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += encode_varint(number << 3) + encode_varint(value)
        else:
            content = value.encode() if isinstance(value, str) else value
            encoded += encode_varint(number << 3 | 2) + encode_varint(len(content)) + content
    return encoded


def encode_value_info(name, element_type):
    tensor_type = encode_message((1, encode_message((1, element_type))))
    return encode_message((1, name), (2, tensor_type))


def encode_lookup_model(table):
    """Return an ONNX model whose output is `table[input_ids]`; field numbers follow onnx.proto."""
    tensor = encode_message(
        *((1, size) for size in table.shape), (2, ONNX_FLOAT), (8, "table"), (9, table.tobytes())
    )
    input_names = ("input_ids", "attention_mask", "token_type_ids")
    graph = encode_message(
        (1, encode_message((1, "table"), (1, "input_ids"), (2, "output"), (4, "Gather"))),
        (2, "synthetic"),
        (5, tensor),
        *((11, encode_value_info(name, ONNX_INT64)) for name in input_names),
        (12, encode_value_info("output", ONNX_FLOAT)),
    )
    return encode_message((1, 8), (7, graph), (8, encode_message((2, 13))))


def write_pretrained_directory(directory, texts):
    """Write a directory for FINBINS_PRETRAINED that knows the most frequent words of `texts`.

    The vectors' columns are orthogonal small integers, so their principal components are exact
    and every processor derives the same word vectors.
    """
    word_counts = Counter(re.findall(r"[a-z]{2,}", " ".join(texts).lower()))
    pieces = ["industry", *ascii_lowercase, *(f"##{letter}" for letter in ascii_lowercase)]
    pieces += [word for word, _ in word_counts.most_common() if word != "industry"]
    tokens = [*pieces[:PIECE_COUNT], "[CLS]", "[SEP]"]
    bits = np.arange(len(tokens))[:, None] >> np.arange(DIMENSION_COUNT) & 1
    table = ((2 * bits - 1) * (8 + np.arange(DIMENSION_COUNT))).astype("<f4")
    (directory / "onnx").mkdir(parents=True, exist_ok=True)
    (directory / "onnx" / "model_quantized.onnx").write_bytes(encode_lookup_model(table))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    (directory / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}) + "\n")
