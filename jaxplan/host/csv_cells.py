"""Reads numbers, flags and labels as people and spreadsheets write them."""

import math
import re
import unicodedata
from collections.abc import Hashable
from decimal import Decimal

import numpy as np

from jaxplan.host.csv_table import Column

# Typographic and full-width signs. Unicode's own folding would also turn 10² into 102.
_SIGNS = str.maketrans("\u2212\u2013\uff0d\uff0e\uff05\u00a0\u202f\u2009\u2019", "---.%   '")
_CURRENCY = re.compile(r"^([-+(]?) ?[$€£¥₩\uffe6] ?| ?[$€£¥₩원](?=\)?$)")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([, '])\d{3}(\1\d{3})*(\.\d*)?")
_FRACTION = re.compile(r"([-+]?\d+) ?/ ?(\d+)")
# 1,234 or 1.234: either a thousand and more, or one and a bit.
_TWO_READINGS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\d.,eE])")

_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "1", "wahr", "vrai", "참", "예"], True)
_FLAGS |= dict.fromkeys(["false", "f", "no", "n", "0", "falsch", "faux", "거짓", "아니오"], False)

_NUMERAL = re.compile(r"[-+]?[0-9]{1,30}(\.[0-9]{1,30}([eE][-+][0-9]{2})?)?")


def decimal_mark(probability: Column, reward: Column, separator: str) -> str:
    """The decimal mark that the file's numbers show. Raises if it matters and they show none."""
    probabilities, rewards = "\n".join(probability.texts), "\n".join(reward.texts)
    shown = [mark for mark in ".," if mark in probabilities or _shows_decimal(mark, rewards)]
    if len(shown) == 1:
        return shown[0]
    if shown or separator != "," or "," in rewards:
        ambiguous = np.array([bool(_TWO_READINGS.search(text)) for text in reward.texts])
        reward.refuse(
            ambiguous[reward.codes],
            "could have a decimal mark or a thousands separator; say whether the file's "
            "decimal mark is '.' or ',' with the option decimal",
        )
    return "."


def _shows_decimal(mark: str, text: str) -> bool:
    """Whether some number in `text` makes sense only with `mark` as its decimal mark."""
    own, other = re.escape(mark), re.escape(",."[mark == ","])
    not_a_group = rf"{own}(?:(?!\d{{3}}(?![\deE]))|(?<!\d.)|(?<=0.)(?<!\d0.)|(?<=\d{{4}}.))\d"
    after_a_group = rf"{other}\d{{3}}[.,]\d"
    return any(re.search(pattern, text) for pattern in (not_a_group, after_a_group))


def read_numbers(column: Column, decimal: str) -> np.ndarray:
    """`[rows]` float64, with no NaN."""
    texts = column.texts
    if decimal == ",":
        swap = str.maketrans(".,", ",.")
        texts = "\0".join(texts).translate(swap).split("\0")
    numbers = np.fromiter(map(_number, texts), np.float64, len(texts))[column.codes]
    column.refuse(column.blank(), "is empty")
    column.refuse(np.isnan(numbers), "is not a number")
    return numbers


def _number(text: str) -> float:
    """The number in a cell whose decimal mark is a point, or NaN."""
    try:
        return float(text)
    except ValueError:
        text = _CURRENCY.sub(r"\1", text.translate(_SIGNS), count=1)
    if text.startswith("(") and text.endswith(")"):  # An accountant's minus sign.
        text = f"-{text[1:-1]}"
    percent = text.endswith("%")
    text = text.removesuffix("%").strip()
    # A comma that cannot be grouping thousands is a decimal mark, whatever other cells use.
    text = re.sub("[, ']", "", text) if _GROUPED.fullmatch(text) else text.replace(",", ".")
    try:
        if not percent and (fraction := _FRACTION.fullmatch(text)):
            return int(fraction[1]) / int(fraction[2])
        return float(Decimal(text).scaleb(-2) if percent else text)
    except (ValueError, ArithmeticError):
        return math.nan


def read_flags(column: Column) -> np.ndarray:
    """`[rows]` bool. An empty cell is false."""
    words = (unicodedata.normalize("NFC", text).lower() or "0" for text in column.texts)
    flags = np.array([_FLAGS.get(re.sub(r"[.,]0+$", "", word), -1) for word in words])[column.codes]
    column.refuse(flags < 0, "is neither true nor false")
    return flags > 0


def read_labels(*columns: Column) -> tuple[list[Hashable], list[np.ndarray]]:
    """The labels that `columns` share, and each column as indices into them, or -1 if empty.

    Whole numbers come first, in numerical order, and then names in order of first appearance.
    """
    texts = dict.fromkeys(text for column in columns for text in column.texts if text)
    spelled = {text: _tidy(text) for text in texts}
    numbers = _whole_numbers(list(dict.fromkeys(spelled.values())))
    # As in 007 or the bit string 01, a leading zero belongs to the label.
    padded = any(len(text) > 1 and text[0] == "0" and text[1] != "." for text in numbers)
    label_of = {} if padded else numbers
    ordered = [*sorted(numbers, key=numbers.__getitem__), *spelled.values()]
    labels: list[Hashable] = list(dict.fromkeys(label_of.get(text, text) for text in ordered))
    position = {label: index for index, label in enumerate(labels)}
    index = {text: position[label_of.get(tidy, tidy)] for text, tidy in spelled.items()} | {"": -1}
    return labels, [
        np.array([index[text] for text in column.texts], np.int32)[column.codes]
        for column in columns
    ]


def _tidy(text: str) -> str:
    if text.isascii() and text.isalnum():
        return text
    return " ".join(unicodedata.normalize("NFC", text).replace("\u2212", "-").split())


def _whole_numbers(texts: list[str]) -> dict[str, int]:
    """The texts that are whole numbers; none if 1.0 is just one label among 0.5 and 1.5."""
    numbers = {}
    for text in filter(_NUMERAL.fullmatch, texts):
        number = Decimal(text) if "." in text else int(text)
        if number != int(number):
            return {}
        numbers[text] = int(number)
    return numbers
