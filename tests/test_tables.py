import pytest

from jaxgd.cli.tables import read_table

CLEAN = "size,age,price\n1.5,10,100.25\n2.5,20,200.5\n"


def read(tmp_path, text, features=None, decimal=None):
    path = tmp_path / "table.csv"
    path.write_bytes(text.encode())
    X, y, *_ = read_table(path, "price", features, decimal)
    return X.tolist(), y.tolist()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace(".", ","),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n") + ",,\n  \n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("price", " Price "),
        "Houses, with their price\n\n" + CLEAN,
        "price,,\n" + CLEAN,
        "sep=;\nTarget;price\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("size", "size (m2; net)"),
        CLEAN.replace(",", "\t").replace("size", "size (m2, net, inner, est.)"),
        CLEAN.replace(",", ";").replace("size", "size, m2").replace("age", "age, years"),
        '"size","age","price"\n"1,5","10","100,25"\n"2,5","20","200,5"\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == ([[1.5, 10], [2.5, 20]], [100.25, 200.5])


def test_features_are_taken_in_the_order_given(tmp_path):
    for features in (["age", "size"], ["AGE,size"]):
        assert read(tmp_path, CLEAN, features)[0] == [[10, 1.5], [20, 2.5]]


def test_labels_and_truth_values(tmp_path):
    text = "old,price\nTrue, low\n\nFalse,high \n"
    assert read(tmp_path, text) == ([[1], [0]], ["low", "high"])


def test_another_encoding(tmp_path):
    (tmp_path / "table.csv").write_text("größe\tprice\n1\t2\n", "utf-16")
    assert read_table(tmp_path / "table.csv", "price", encoding="utf-16").features == ["größe"]


def test_the_flag_settles_a_doubtful_mark(tmp_path):
    assert read(tmp_path, "size;price\n1,234;5\n", decimal=",") == ([[1.234]], [5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("20,", ","), "'age' is empty or not finite in 1 of 2 rows, first on line 3"),
        (CLEAN.replace("20,", "old,"), "'age' is not numeric: line 3 has 'old'"),
        (CLEAN.replace("price", "prices"), "no column 'price'; did you mean 'prices'"),
        (CLEAN.replace("age", "price"), "2 columns are named 'price'"),
        (CLEAN.replace("size", ""), "column 1 has no name"),
        (CLEAN.replace(".25", ",25"), "more cells than the header"),
        (CLEAN.replace("200.5", "200,5"), "line 3"),
        ("size;price\n1,234;5\n", "--decimal"),
        ("size;price\n1,5;2,5\n1.234;5\n", "line 3 has '1.234'"),
        ("a,b,c,price\nx,1,,2\n", "'a' is not numeric.* also in 'c'"),
        ("a,price\n1,x\n2,y\n3,z\n", "numbers or two labels"),
        ("a,price\n1,x\n2,\n3,z\n", "'price' is empty .* line 3"),
        ("size,price\n", "no rows"),
        ("", "no columns"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)
