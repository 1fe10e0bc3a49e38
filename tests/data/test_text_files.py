"""Files as people save them read the same as clean ones, or the message names the cause."""

import gzip
import re

import numpy as np
import pytest

from actlab.data import columns, load, preview
from actlab.errors import InputError

HEADER = "place,size,weight,kind\n"
ROWS = [
    f"{['north', 'south', 'west'][row % 3]},{row * 1.5 + 0.25},{900 + 37 * row},"
    f"{['cat', 'dog'][row % 2]}\n"
    for row in range(24)
]
BODY = "".join(ROWS)
CLEAN = HEADER + BODY


def with_row(row, at=5):
    return HEADER + "".join([*ROWS[:at], row, *ROWS[at:]])


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": re.sub(r";1(\d{3})", r";1.\1", CLEAN.replace(",", ";").replace(".", ",")),
    "thousands commas": re.sub(r",1(\d{3})", r',"1,\1"', CLEAN),
    "thousands spaces": re.sub(r",1(\d{3})", ",1\u202f\\1", CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "runs of spaces": CLEAN.replace(",", "   "),
    "spaces and a tab": re.sub(r" +(cat|dog)", '\t"\\1"', BODY.replace(",", "  ")),
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "byte-order mark": "\ufeff" + CLEAN,
    "byte-order mark, no header": "\ufeff" + BODY,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no header": BODY,
    "no header, decimal commas": BODY.replace(",", ";").replace(".", ","),
    "title": "Animals, by place\n\n" + CLEAN,
    "padded title": "Animals,,,\nExported,2024,,\n,,,\n" + CLEAN,
    "group names": "where,body,body,what\n" + CLEAN,
    "units": HEADER + ",cm,g,\n" + BODY,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "comment": with_row("# checked, twice\n"),
    "empty rows": with_row("\n,,,\n  \n") + ",,,\n\n",
    "totals": CLEAN + "Total,420,31812,\n",
    "totals above averages": CLEAN + "Total,420,31812,\nAverage,17.5,1325.5,\n",
    "a block of statistics": CLEAN + "\nMean,17.5,1325.5,\nStd dev,10,261,\nMax,34,1751,\n",
    "totals on top": HEADER + "Total,420,31812,\n" + BODY,
    "Windows-1252": CLEAN.replace("size", "size °C").encode("cp1252"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "a shuffled index": "," + HEADER + "".join(f"{n * 7 % 24},{row}" for n, row in enumerate(ROWS)),
    "an index that repeats": "," + HEADER + "".join(f"{n // 2},{r}" for n, r in enumerate(ROWS)),
    "an index saved twice": ",Unnamed: 0,"
    + HEADER
    + "".join(f"{n},{n % 5},{row}" for n, row in enumerate(ROWS)),
    "totals without a label": CLEAN + ",420,31812,\n",
    "wavelengths as names": "place,900.5,901.5,kind\n" + BODY,
    "unit without a space": re.sub(r",(\d+),", r",\1kg,", CLEAN),
    "padded footer": CLEAN + ",,,\nSource: a survey,,,\n# by Ann,,,\n",
    "totals in other words": CLEAN + "Ventes totales,420,31812,\nMoyenne,17.5,1325.5,\n",
    "unlabelled sums and means": CLEAN + ",17.5,1325.5,\n,420,31812,\n",
    "footer": CLEAN + "\nSource: a survey\n",
    "stray spaces": CLEAN.replace(",", " , "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in rows only": HEADER + BODY.replace("\n", ",\n"),
    "pandas' index": "," + HEADER + "".join(f"{n},{row}" for n, row in enumerate(ROWS)),
    "R's row names": HEADER + "".join(f'"{n}",{row}' for n, row in enumerate(ROWS, 1)),
    "pandas' default names": "0,1,2,3\n" + BODY,
    "years as names": "place,2019,2020,kind\n" + BODY,
    "case": CLEAN.replace("cat", "Cat", 2).replace("west", "WEST", 1),
    "full stop": CLEAN.replace("cat", "cat.", 1),
    "currency": re.sub(r",(\d+),", r",$\1,", CLEAN),
    "unit": re.sub(r",(\d+),", r",\1 kg,", CLEAN),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_reads_as_the_clean_file(save, text):
    clean, other = (
        load(save(CLEAN, "clean.csv"), normalize=False),
        load(save(text), normalize=False),
    )
    assert other.classes == ("cat", "dog")
    for part in ("x_train", "y_train", "x_val", "y_val"):
        np.testing.assert_array_equal(getattr(other, part), getattr(clean, part))


def test_the_clean_file_has_the_written_values(save):
    data = load(save(gzip.compress(CLEAN.encode()), "DATA.CSV.GZ"), normalize=False)
    rows = np.column_stack([np.vstack([data.x_train, data.x_val]), [*data.y_train, *data.y_val]])
    assert rows[rows[:, 3].argsort()].tolist() == [
        [*np.eye(3)[row % 3], row * 1.5 + 0.25, 900 + 37 * row, row % 2] for row in range(24)
    ]


REFUSED = {
    "": "is empty",
    ",,\n,,\n": "is empty",
    HEADER: "no rows",
    "y\n" + "1\n2\n" * 9: "only one column",
    '[{"a": 1, "b": 2}]': "JSON",
    HEADER + "".join(ROWS[:4]): "4 rows; at least 10",
    with_row("north,1.5,3,cat,extra\n"): "Line 7 .* 5 fields where the others have 4",
    with_row("north,1.5\n"): "Line 7 .* 2 fields",
    with_row("north\n"): "Line 7 .* 1 field ",
    with_row('"two\nlines",1.5,3,cat\nnorth,1.5\n'): "Line 9 .* 2 fields",
    with_row('north,1.5,3,"cat\n'): "Line 7 .* never closed",
    with_row("north,about 3,3,cat\n", at=0): "'size' holds numbers, but has 'about 3' on line 2",
    "Title\n" + with_row("\n \nnorth,1.5.2,3,cat\n"): "'1.5.2' on line 10",
    with_row('"two\nlines",1.5,3,cat\nnorth,x,3,cat\n'): "'x' on line 9",
    with_row('north,"1,5",3,cat\n'): "mixes decimal marks: '0.25' on line 2 and '1,5' on line 7",
    with_row("north,n.d.,n.d.,cat\n", at=0): "'n.d.' on line 2",
    with_row("north,1.5,3 k,cat\n"): "'3 k' on line 7",
    with_row("north,1e300,3,cat\n"): "1e\\+300 on line 7",
    bytes(range(256)) * 4: "not text in UTF-8, UTF-16 or Windows-1252",
    "price\n" + "1,5\n22,25\n" * 9: "only one column",
    "1,05\n22,25\n" * 9: "only one column",
    "unit price\n" + "1 234,5\n2 000,25\n" * 9: "only one column",
    "name\n" + "Ada Lovelace\nAlan Turing\n" * 9: "only one column",
    "Full name\n" + "Ada Lovelace\nAlan Turing\n" * 9: "only one column",
    "name\n" + "Lovelace, Ada\nTuring, Alan\n" * 9: "only one column",
    "Start time\n" + "2024-01-31 10:00:00\n2024-02-01 11:30:00\n" * 9: "only one column",
    "3 May 2024 10:00\n4 May 2024 11:30\n" * 9: "only one column",
    "weight\n" + "1.5 kg\n2 kg\n" * 9: "only one column",
}


@pytest.mark.parametrize(("text", "message"), REFUSED.items(), ids=REFUSED.values())
def test_a_refusal_names_the_cause(save, text, message):
    with pytest.raises(InputError, match=message):
        load(save(text))


def test_skipped_lines_are_reported(save):
    notes = " ".join(preview(save(f"Animals\n{CLEAN}Total,1,2,\nSource: a survey\n")).notes)
    assert all(text in notes for text in ("'Animals'", "Line 27", "'Source: a survey'"))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("word", ["é", "Ã", "€ ±", "Größe"])
def test_labels_keep_their_letters(save, encoding, word):
    assert word in load(save(("x,y\n" + f"1,{word}\n2,z\n" * 6).encode(encoding))).classes


def test_two_columns_of_whole_numbers_are_two_columns(save):
    assert preview(save("1,5\n22,25\n3,7\n" * 6)).inputs == 1


def test_a_last_row_that_is_somebodys_name_stays(save):
    assert preview(save(CLEAN + "Max,1.5,3,cat\n")).rows == 25


def test_names_stay_text_and_become_distinct(save):
    assert columns(save(" 007 ,x,x,NA\n" + BODY)) == ["007", "x", "x_2", "NA"]
    assert columns(save(BODY)) == ["column_1", "column_2", "column_3", "column_4"]


@pytest.mark.parametrize("header", ["", "cap,smell,safe\n"])
def test_a_table_of_words_keeps_all_its_rows(save, header):
    assert preview(save(header + "x,p,yes\nb,a,no\n" * 6)).rows == 12


def test_a_first_row_with_a_usual_word_is_data(save):
    assert preview(save("K,1,a\n2,2,b\n3,3,a\n4,1,b\n" * 5)).rows == 20


def test_unlabelled_totals_do_not_become_a_target(save):
    assert preview(save(CLEAN + ",420,31812,\n"), "weight").rows == 24


def test_a_wide_table_with_numbered_columns(save):
    rows = np.random.default_rng(0).integers(0, 9, (12, 300))
    lines = [range(300), *rows]
    summary = preview(save("\n".join(",".join(map(str, line)) for line in lines)))
    assert (summary.rows, summary.inputs, summary.target) == (12, 299, "299")


def test_numbers_that_are_called_categories_keep_their_spelling(save):
    codes = ("038", "1.1", "1.10", "12345678901234567", "12345678901234568", "38")
    path = save("x,y\n" + "".join(f"{n}.5,{codes[n % 6]}\n" for n in range(24)))
    assert sorted(load(path, columns={"y": "category"}).classes) == sorted(codes)
