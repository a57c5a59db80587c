"""Bytes to text."""

import random

import pytest

from lazulite.files.text import decode_text

WORDS = {
    "cp1252": ["Köln München Zürich", "café thé crème", "España Málaga niño", "£5 €6"],
    "cp1250": ["Łódź Kraków Gdańsk Poznań"],
    "cp1251": ["Москва Казань Самара", "да нет"],
    "cp1253": ["Αθήνα Πάτρα Βόλος"],
    "shift_jis": ["東京 大阪 名古屋 札幌", "はい いいえ"],
    "gbk": ["北京 上海 广州 深圳"],
    "cp949": ["서울 부산 대구"],
    "mac_roman": ["Köln München café crème"],
}
CASES = [(page, words.split()) for page, sets in WORDS.items() for words in sets]


def table(words, rows):
    lines = [f"{n},{words[n % len(words)]},{n * 7.25},{n * 131 % 9973}\n" for n in range(rows)]
    return "id,label,size,price\n" + "".join(lines)


@pytest.mark.parametrize(("page", "words"), CASES, ids=[page for page, _ in CASES])
def test_a_code_page_is_found_among_any_amount_of_digits(page, words, caplog):
    late = table(["plain"], 9000) + table(words, 6)
    for text in (" ".join(words) + "\n", table(words, 6), table(words, 900), late):
        assert decode_text(text.replace("\n", "\r\n").encode(page), "notes") == text
    assert "notes is not UTF-8" in caplog.text


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_is_never_taken_for_a_code_page(encoding, caplog):
    draw = random.Random(0)
    pieces = [word for _, words in CASES for word in words] + [
        "\x1b[2J",
        "\x1b$B",
        "~{",
        "🙂",
        "\n",
    ]
    for _ in range(200):
        text = "a " + "".join(draw.choices(pieces, k=draw.randrange(6)))
        assert decode_text(text.encode(encoding), "notes") == text
    assert not caplog.text


def test_damaged_utf8_is_refused():
    for damaged in ("a €".encode()[:-1], "é".encode() + b"\xe9 ", "д".encode() + b"\xff"):
        with pytest.raises(ValueError, match="notes is not valid UTF-8 at byte 2"):
            decode_text(damaged, "notes")
    with pytest.raises(ValueError, match="not valid UTF-8"):
        decode_text(table(["Köln"], 20).encode() + "Zürich\n".encode("cp1252"), "notes")


def test_a_binary_file_is_refused():
    with pytest.raises(ValueError, match="not text"):
        decode_text(b"PK\x03\x04\x14\x00 and more of an archive", "notes")
