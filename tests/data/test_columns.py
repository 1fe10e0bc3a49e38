"""What each column is read as, and what becomes of it."""

import numpy as np
import pandas as pd
import pytest

from actlab.data import columns, load, preview
from actlab.errors import InputError

SIZES = [1.5, 2.25, 7.0]


def described(path, name, **options):
    return preview(path, **options).columns.set_index("column").loc[name]


@pytest.mark.parametrize("gap", ["", "?", " ? ", "NA", "nan", "#DIV/0!", "-", "None", "inf"])
def test_missing_numbers(table, gap):
    column = described(table(x=[*SIZES, gap]), "x")
    assert (column["read as"], column["missing"]) == ("number", 5)


def test_signs_and_none_are_labels_among_words(table):
    assert load(table(x=SIZES, y=["+", "-", "None"])).classes == ("+", "-", "None")


@pytest.mark.parametrize(("separator", "cell"), [(";", "1.234"), (";", "1,234"), (",", '"1,234"')])
def test_ambiguous_numbers_are_refused(table, separator, cell):
    with pytest.raises(InputError, match=r"'1.234' on line 3, which could be"):
        load(table(separator=separator, x=["5", cell]))


@pytest.mark.parametrize(
    ("cell", "other", "value"),
    [("1.234", "0.5", 1.234), ("1.234", "0,5", 1234), ("1,234", "0,5", 1.234)],
)
def test_other_columns_settle_the_decimal_mark(table, cell, other, value):
    assert preview(table(separator=";", x=[cell], other=[other])).head["x"][0] == value


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["880,00 €", "1.200,50 €", "3,5- €", "- €"], [880, 1200.5, -3.5, 0]),
        (
            ["($152.50)", "$1,200.00", "$ (3.25)", "-$4.50", "$  -  "],
            [-152.5, 1200, -3.25, -4.5, 0],
        ),
        (["3.5-", "2.5", "(7.25)", "1e-3"], [-3.5, 2.5, -7.25, 0.001]),
        (["'0.5'", "'-1.5'", "'7"], [0.5, -1.5, 7]),
        (["USD 12.50", "USD -3.25"], [12.5, -3.25]),
        (["(2.5%)", "3.5%"], [-2.5, 3.5]),
    ],
)
def test_numbers_as_ledgers_write_them(table, cells, values):
    assert preview(table(separator="\t", x=cells)).head["x"].tolist()[: len(values)] == values


def test_any_guess_about_a_column_can_be_overruled(table):
    path = table(
        t=range(20), zip=[10, 20, 30], x=[*[1.5] * 19, "broken"], note=["u", "v"], y=["A", "a"]
    )
    with pytest.raises(InputError, match="same value on every row"):
        load(path)
    chosen = {"t": "number", "zip": "category", "X": "number", "note": "leave out", "y": "category"}
    data = load(path, columns=chosen, normalize=False)
    x = np.vstack([data.x_train, data.x_val])
    assert data.classes == ("A", "a")
    assert x[x[:, 0].argsort()].tolist() == [[t, *np.eye(3)[t % 3], 1.5] for t in range(20)]
    assert preview(path, columns={"x": "leave_out", "y": "leave_out"}).target == "note"


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"sise": "number"}, "Did you mean 'size'"),
        ({"y": "number"}, "only text, such as 'a' on line 2"),
        ({"size": "text"}, "should be number, category or leave_out"),
    ],
)
def test_a_choice_that_cannot_hold_is_refused(table, chosen, message):
    with pytest.raises(InputError, match=message):
        load(table(size=SIZES), columns=chosen)


def test_a_late_word_in_a_long_column_is_found(table):
    path = table(rows=6000, x=[*[1.5] * 5998, "broken", 2.5])
    with pytest.raises(InputError, match="on line 6000"):
        load(path)
    assert columns(path) == ["x", "y"]


def test_a_scale_with_words_is_a_category_and_says_so(table):
    summary = preview(table(rooms=["1", "2", "3+"]))
    assert summary.inputs == 3
    assert any("'rooms' is read as text" in note and "'3+'" in note for note in summary.notes)


def test_amounts_in_different_units_are_text_and_say_so(table):
    assert "'1 kg' on line 2 is not a plain number" in preview(table(x=["1 kg", "2 g"])).notes[-1]


def test_ticket_codes_do_not_stop_the_file(table):
    tickets = [f"PC {n}" if n % 4 == 0 else 1000 + n for n in range(40)]
    assert "left out" in described(table(40, ticket=tickets, x=SIZES), "ticket")["what was done"]


@pytest.mark.parametrize(
    ("name", "values", "kept"),
    [
        ("PassengerId", range(500, 0, -7), False),
        ("row", range(1, 21), False),
        ("comment", [f"said {n} things" for n in range(20)], False),
        ("blank", [""], False),
        ("store_id", [1, 2, 3], True),
        ("paid", range(500, 0, -7), True),
        ("year", range(1990, 2010), True),
    ],
)
def test_identifiers_and_free_text_are_left_out(table, name, values, kept):
    assert load(table(**{name: values}, x=SIZES)).inputs == 1 + kept


def test_a_headerless_first_column_of_serial_numbers_is_left_out(save):
    text = "".join(f"{1000025 + 977 * n},{n % 7},{2 + n % 2 * 2}\n" for n in range(20))
    data = load(save(text))
    assert (data.inputs, data.classes) == (1, ("2", "4"))


def test_rare_categories_share_an_input(table):
    data = load(table(600, town=[f"t{n}" for n in range(150)]), normalize=False)
    assert data.inputs == 101
    assert (data.x_train.sum(axis=1) == 1).all()


@pytest.mark.parametrize(
    "day", ["2024-01-31", "2024-01-31T01:00:00+01:00", "31/01/2024", "1/31/2024", "31 Jan 2024"]
)
def test_dates(table, day):
    path = table(day=[day, ""])
    assert preview(path).head["day"][0] == pd.Timestamp("2024-01-31")
    assert load(path, normalize=False).x_train[0, 0] == np.float32(1706659200)


@pytest.mark.parametrize("day", ["01/02/2024", "31/01/24"])
def test_ambiguous_dates_are_left_out(table, day):
    assert "ambiguous" in described(table(day=[day], x=SIZES), "day")["what was done"]


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        ([10, 2, 4.0], "auto", ("2", "4", "10")),
        ([10, 2, 4], "numbers", ()),
        (SIZES, "auto", ()),
        (SIZES, "classes", ("1.5", "2.25", "7")),
        (range(18, 70), "auto", ()),
        (range(30), "auto", tuple(map(str, range(30)))),
    ],
)
def test_classes_or_numbers(table, values, task, classes):
    data = load(table(300, x=SIZES, y=values), task=task)
    assert data.classes == classes
    assert data.y_train.shape == ((240,) if classes else (240, 1))


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["a", "b"], {"target": "sise"}, "no column 'sise'. Did you mean 'size'"),
        (["a", "b"], {"task": "numbers"}, "'a' is not a number"),
        (["a", "b"], {"task": "regression"}, "not 'regression'"),
        (["a"], {}, "same value on every row"),
        ([""], {}, "only 0 rows have a value"),
        ([f"car {n}" for n in range(1001)], {}, r"free text.*Choose another \('size'\)"),
        (range(1001), {"task": "classes"}, "1,001 classes, and the limit is 1,000"),
    ],
)
def test_unusable_targets(table, values, options, message):
    path = table(1001, size=SIZES, y=values)
    with pytest.raises(InputError, match=message):
        load(path, **options)
    assert columns(path) == ["size", "y"]


def test_no_usable_input(table):
    with pytest.raises(InputError, match=r"no column to use as an input.*'name'"):
        load(table(name=[f"n{n}" for n in range(20)]))


def test_the_preview_matches_what_is_loaded(table):
    path = table(Kind=["b", "a", "a", "?"], x=["NA", 1.5], y=["u", "v", "", "w", "w"])
    summary, data = preview(path, "kind"), load(path, "kind")
    assert (summary.rows, summary.target, summary.task, summary.classes) == (
        15,
        "Kind",
        "classes",
        ("a", "b"),
    )
    assert (len(data.x_train), len(data.x_val), data.inputs, summary.inputs) == (12, 3, 4, 4)
    assert summary.columns["missing"].tolist() == [5, 10, 4]
    assert summary.head.iloc[1].tolist() == ["a", 1.5, "v"]
    assert "Rows without a target are left out: 5 of 20." in summary.notes
