"""Workbooks, ARFF, zips and pandas' indexes read as the same table does from a clean CSV."""

import zipfile
from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlwt
from PIL import Image

from actlab.data import load, preview
from actlab.errors import InputError

TABLE = pd.DataFrame(
    {
        "place": ["north", "São Paulo", "west"] * 8,
        "size": [1.234 + n for n in range(24)],
        "count": [None, *range(23)],
        "kind": ["cat", "dog"] * 12,
    }
)
ROWS = [list(TABLE), *TABLE.astype(object).where(TABLE.notna(), None).to_numpy().tolist()]


@pytest.fixture
def same(tmp_path):
    TABLE.to_csv(tmp_path / "clean.csv", index=False)
    clean = load(tmp_path / "clean.csv")
    return lambda path: (load(path).checksum, load(path).classes) == (clean.checksum, clean.classes)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


SHEETS = {
    "plain": ROWS,
    "titled and indented": [[None, "Animals, 2024"], [], *([None, *row] for row in ROWS)],
    "totals and a note": [*ROWS, [], ["Total", 305.6, 253], ["Average", 12.7, 11], ["Source: us"]],
    "numbers kept as text": [[a, b, c if c is None else str(c), d] for a, b, c, d in ROWS],
    "an error for a gap": [ROWS[0], [*ROWS[1][:2], "#DIV/0!", "cat"], *ROWS[2:]],
    "a name on two lines": [["place", "size\n(cm)", "count", "kind"], *ROWS[1:]],
}  # fmt: skip


@pytest.mark.parametrize("name", SHEETS)
def test_a_sheet_as_people_lay_it_out(tmp_path, same, name):
    assert same(workbook(tmp_path / "book.xlsx", Cover=[["Read me"]], Data=SHEETS[name]))


def test_other_kinds_of_workbook(tmp_path, same):
    TABLE.to_excel(tmp_path / "book.ods")
    old = xlwt.Workbook()
    sheet = old.add_sheet("Data")
    for (row, column), cell in np.ndenumerate(np.array(ROWS, dtype=object)):
        sheet.write(row, column, cell)
    old.save(tmp_path / "book.xls")
    TABLE.to_csv(tmp_path / "text.xls", sep="\t", index=False)
    assert all(same(tmp_path / name) for name in ("book.ods", "book.xls", "text.xls"))


def test_a_sheet_keeps_its_types_and_names_the_sheets_left(tmp_path):
    rows = [
        ["day", "size", "typed", "ok"],
        *([date(2024, 1, n + 1), 1.234, "0,5", n > 5] for n in range(12)),
    ]
    summary = preview(workbook(tmp_path / "book.xlsx", First=rows, Second=ROWS))
    assert summary.head.iloc[0].tolist() == [pd.Timestamp("2024-01-01"), 1.234, 0.5, "False"]
    assert "not 'Second'" in summary.notes[0]


def test_a_stray_cell_far_away_is_refused_and_takes_no_memory(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(InputError, match="limit exceeded"):
        load(tmp_path / "far.xlsx")


def test_arff(save, same):
    header = (
        "% A comment\n@RELATION pets\n@attribute place string\n@attribute 'size in cm' real\n"
        "@attribute count numeric\n@attribute kind {cat, dog}\n@data\n"
    )
    rows = (f"'{a}',{b},{'?' if c is None else c},{d}\n" for a, b, c, d in ROWS[1:])
    assert same(save(header + "".join(rows), "pets.arff"))
    coded = "@relation r\n@attribute d date\n@attribute code {1,2,3}\n@attribute y real\n@data\n"
    coded += "".join(f"2024-01-0{n % 3 + 1},{n % 3 + 1},{n / 2}\n" for n in range(12))
    assert preview(save(coded, "coded.arff")).columns["read as"].tolist() == [
        "date",
        "text",
        "number",
    ]
    with pytest.raises(InputError, match=r"not valid ARFF.*line 8"):
        load(save(header + "'north',1,2,fox\n", "bad.arff"))


def test_a_zip_is_read_if_it_holds_one_table(tmp_path, same):
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        archive.write(workbook(tmp_path / "book.xlsx", Data=ROWS), "pets/book.xlsx")
        for other in ("__MACOSX/pets/._book.xlsx", "pets/README.txt", "pets/pets.names"):
            archive.writestr(other, "about")
    assert same(tmp_path / "pets.zip")
    with zipfile.ZipFile(tmp_path / "pets.zip", "a") as archive:
        archive.writestr("test.csv", "")
    with pytest.raises(InputError, match=r"holds 2 tables \(pets/book.xlsx, test.csv\)"):
        load(tmp_path / "pets.zip")


def test_a_named_index_in_parquet_is_no_input_and_no_target(tmp_path, same):
    TABLE.assign(patient=np.arange(24)[::-1] * 1.5).set_index("patient").to_parquet(
        path := tmp_path / "t.pq"
    )
    assert same(path)
    assert load(path, columns={"patient": "number"}).inputs == load(path).inputs + 1


@pytest.mark.parametrize("name", ["cat.jpeg", "cat.HEIC", "cat.csv"])
def test_a_photo_is_called_one(tmp_path, name):
    Image.new("RGB", (8, 8)).save(tmp_path / name, "JPEG")
    with pytest.raises(InputError, match="is an image"):
        load(tmp_path / name)
