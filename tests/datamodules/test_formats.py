import random

import pytest

from datamodules.formats import Label, Tags, Text

TAGS = Tags(["color", "core_product_type"])
QUERY = {"tokens": ["red", "kettle"]}


@pytest.mark.parametrize(
    ("output", "prediction"),
    [("Exact", "Exact"), (" Exact\n", "Exact"), ("exact", None), ("Exact.", None), ("Exact match", None), ("", None)],
)
def test_a_label_must_match_exactly(output, prediction):
    assert Label(["Exact", "Substitute"]).parse({}, output) == (prediction, prediction is not None)


def test_empty_text_is_invalid():
    assert Text([]).parse({}, " \n") == ("", False)


@pytest.mark.parametrize(
    "output",
    [
        "(red, B-color) (kettle, B-core_product_type)",
        "(red, B-color), (kettle, B-core_product_type)",
        "(red,B-color)(kettle,B-core_product_type)",
        "(red, B-color)\n(kettle, B-core_product_type)\n",
        "[(red, B-color), (kettle, B-core_product_type)]",
        "red, B-color kettle, B-core_product_type",
        "red, B-color, kettle, B-core_product_type",
        "red, B-color\nkettle, B-core_product_type",
    ],
)
def test_brackets_around_pairs_are_optional(output):
    assert TAGS.parse(QUERY, output) == (["B-color", "B-core_product_type"], True)


@pytest.mark.parametrize(
    "output",
    [
        "",
        "(red, B-color)",
        "(kettle, B-core_product_type) (red, B-color)",
        "(red, B-color) (kettles, B-core_product_type)",
        "(Red, B-color) (kettle, O)",
        "(red, B-colour) (kettle, O)",
        "(red, color) (kettle, O)",
        "(red, B-color) (kettle, O",
        "(red, B-color) (kettle, O) (kettle, O)",
        "Sure: (red, B-color) (kettle, O)",
        "(red, B-color) (kettle, O) I hope this helps",
        "red, Okettle, O",
    ],
)
def test_any_other_deviation_makes_the_whole_query_outside(output):
    assert TAGS.parse(QUERY, output) == (["O", "O"], False)


@pytest.mark.parametrize("seed", range(20))
def test_every_constrained_answer_is_legal_and_parses_back(seed):
    draw = random.Random(seed)
    for _ in range(50):
        signs = ["(", ")", ",", '"', "'", "[", "]", "O", "B-color", "a", "é"]
        fields = {"tokens": ["".join(draw.choices(signs, k=draw.randint(1, 3))) for _ in range(draw.randint(1, 6))]}
        written = []
        while pieces := TAGS.continuations(fields, written):
            written.append(draw.choice(pieces))
        tags = [piece[1:-1] for piece in written[1::2]]
        assert "".join(written) == TAGS.render(fields, tags)
        assert TAGS.parse(fields, "".join(written)) == (tags, True)
        assert len("".join(written)) <= TAGS.longest(fields, lambda pieces, _: max(map(len, pieces)))
        assert all(tag[0] != "I" or before[2:] == tag[2:] for before, tag in zip(["O", *tags], tags, strict=False))
