import pytest

from repmaf import InputError
from repmaf.options import parsers


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parsers.parse_integers, "[1, 64]", (1, 64)),
        (parsers.parse_integer_ranges, "5, 0,3-5", (0, 3, 4, 5)),
        (parsers.parse_names, "ONNX, litert", ["onnx", "litert"]),
        (parsers.parse_size, "24x20", (24, 20)),
        (parsers.parse_size, "32", (32, 32)),
        (parsers.parse_rgb, "(0.4, 0.5, 0.6)", (0.4, 0.5, 0.6)),
        (
            parsers.parse_key_value_pairs,
            ["a=TRUE", "b=2", "c=avg"],
            {"a": True, "b": 2, "c": "avg"},
        ),
    ],
)
def test_parser_accepts_valid_text(parse, text, expected):
    assert parse("--flag", text) == expected


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parsers.parse_integers, "many"),
        (parsers.parse_integer_ranges, "7-3"),
        (parsers.parse_size, "24x"),
        (parsers.parse_rgb, "0.4,0.5"),
        (parsers.parse_key_value_pairs, ["depth"]),
    ],
)
def test_parser_error_reports_flag(parse, text):
    with pytest.raises(InputError, match="--flag takes"):
        parse("--flag", text)
