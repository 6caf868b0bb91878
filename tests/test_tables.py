import bz2
import gzip
import io
import lzma
import os
import sys
import tarfile
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from jaxgd.cli import files
from jaxgd.cli.main import main
from jaxgd.cli.tables import Wanted

CLEAN = "size,age,price\n1.5,10,100.25\n2.5,20,200.5\n"
EXPECTED = [[1.5, 10], [2.5, 20]], [100.25, 200.5]
BANNER = "%%MatrixMarket matrix coordinate real symmetric\n"


def load(tmp_path, content, *wanted, name="table.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return files.read(tmp_path / name, Wanted(*wanted))


def read(tmp_path, content, features=None, decimal=None, target="price", name="table.csv"):
    X, y, *_ = load(tmp_path, content, target, features, decimal, name=name)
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
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("price", " Price "),
        CLEAN.replace("size", '"size\n(m2)"'),
        CLEAN.replace("age", ' "age,\r\nin\r\nyears"').replace("price", '"price\n"'),
        '"Houses\nfor sale"\nThe 5" plots\n' + CLEAN,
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
    assert read(tmp_path, text) == EXPECTED


def test_features_are_taken_in_the_order_given(tmp_path):
    for features in (["age", "size"], ["AGE,size"]):
        assert read(tmp_path, CLEAN, features)[0] == [[10, 1.5], [20, 2.5]]


def test_labels_and_truth_values(tmp_path):
    text = "old,price\nTrue, low\n\nFalse,high \n"
    assert read(tmp_path, text) == ([[1], [0]], ["low", "high"])


def test_a_last_row_that_is_a_sum_by_chance_is_kept(tmp_path):
    assert read(tmp_path, "a,price\n1,2\n2,4\n3,6\n6,12\n")[1] == [2, 4, 6, 12]
    assert len(read(tmp_path, "a,price\n" + "1,2\n" * 5 + "1,10\n")[1]) == 6


def test_none_is_a_label(tmp_path):
    assert read(tmp_path, "a,price\n1,None\n2,Some\n")[1] == ["None", "Some"]


@pytest.mark.parametrize("text", ["0,1,2\n1e5,2,3\n2,5,6\n", ",0,1,2\n0,1e5,2,3\n1,2,5,6\n"])
def test_names_may_be_numbers(tmp_path, text):
    assert read(tmp_path, text, ["0", "1"], target="2") == ([[1e5, 2], [2, 5]], [3, 6])
    with pytest.raises(ValueError, match="no header above them that names '5'"):
        read(tmp_path, text, target="5")


@pytest.mark.parametrize("text", ["a,price\n{},1\n", "a,price\n{},1\n\t,\t\n", "a;price\n{};1\n"])
def test_every_digit_is_kept(tmp_path, text):
    for digits in ("0.00000000000012345678", "0.30000000000000004", "123456789012345678901234"):
        cell = digits.replace(".", ",") if ";" in text else digits
        assert read(tmp_path, text.format(cell))[0] == [[float(digits)]]


@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("between", [0, 19])
def test_a_stray_quote_loses_no_rows(tmp_path, column, between):
    def table(*notes):
        rows = [["size", "price", "note"], *(["1", "2", note] for note in notes)]
        return "".join("\t".join([*r[:column], r[2], *r[column:2]]) + "\n" for r in rows)

    with pytest.raises(ValueError, match=r"quote that opens 'as is.* line 3"):
        read(tmp_path, table("ok", '"as is', *["ok"] * between, 'pipe 5"'), ["size"])
    assert read(tmp_path, table('"two\n5\nlines"', 'pipe 5"'), ["size"])[1] == [2, 2]


def test_another_encoding(tmp_path):
    content = "größe\tprice\n1\t2\n".encode("utf-16")
    assert load(tmp_path, content, "price", None, None, "utf-16").features == ["größe"]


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
        (CLEAN + "NA,NA,NA\n", "'size' is empty or not finite in 1 of 3 rows, first on line 4"),
        ('"a\nb",price\n"1\n",2\n\nx,3\n', "'a b' is not numeric: line 6 has 'x'"),
        (CLEAN + '"3,4,5\n', "a quote on line 4"),
        ('a,price,"b\n1,2,3\n4,5,6"\n7,8,9\n', "quote that opens 'b' on line 1"),
        ("a,price\n" + "1.5,2\n2.5,3\n" * 3 + "\n12,15\n", "line 9 holds the totals"),
        ("1,2\n3,4\n", "no header"),
        (CLEAN + "Source: a survey\n", "line 4 has 'Source: a survey'"),
        ("size,price\n", "no rows"),
        ("", "no columns"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("table.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("table.tsv.bz2", bz2.compress(CLEAN.encode())),
        ("TABLE.CSV.XZ", lzma.compress(CLEAN.encode())),
        ("table.zip", zipped({"table.csv": CLEAN, "__MACOSX/._table.csv": ""})),
    ],
    ids=["gz", "bz2", "xz", "zip"],
)
def test_compressed_tables(tmp_path, capsys, name, content):
    assert read(tmp_path, content, name=name) == EXPECTED
    (tmp_path / name).write_bytes(content[:-9])
    assert main(["diagnose", str(tmp_path / name), "--target", "price"]) == 2
    assert name in capsys.readouterr().err


def test_a_pipe():
    outlet, inlet = os.pipe()
    os.write(inlet, CLEAN.encode())
    os.close(inlet)
    assert files.read(Path(f"/dev/fd/{outlet}"), Wanted("price")).y.tolist() == EXPECTED[1]
    os.close(outlet)


@pytest.mark.parametrize(("ending", "package"), [("xlsx", "openpyxl"), ("parquet", "pyarrow")])
def test_binary_tables(tmp_path, ending, package):
    pytest.importorskip(package)
    frame, buffer = pd.read_csv(io.StringIO(CLEAN)), io.BytesIO()
    if ending == "xlsx":
        frame.to_excel(buffer, index=False, startrow=2, engine=package)
    else:
        frame.to_parquet(buffer)
    assert read(tmp_path, buffer.getvalue(), name=f"table.{ending}") == EXPECTED


def test_libsvm(tmp_path, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    table = load(tmp_path, "+1 1:0.5 3:2 \n-1 2:1e-3\n", name="data")
    assert table.X.toarray().tolist() == [[0.5, 0, 2], [0, 1e-3, 0]]
    assert (table.y.tolist(), table.features[0]) == ([1, -1], "feature 1")
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert main(["diagnose", str(tmp_path / "data")]) == 2
    assert "jaxgd[formats]" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        BANNER + "% by D1\n\n2 2 3\n1 1 3.0D+01\n2 1 -1d0\n2 2 4",
        BANNER + "2 2 3\r\n1 1 30\r\n1 2 -1\r\n2 2 4\r\n\r\n",
        BANNER.replace("coordinate", "array") + "2 2\n30\n-1\n4\n",
    ],
)
def test_matrix_market(tmp_path, text):
    assert (load(tmp_path, text, name="matrix").A @ [1, 100]).tolist() == [-70, 399]


def test_a_suitesparse_archive(tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/m.mtx").write_text(BANNER + "1 1 1\n1 1 7\n")
    (tmp_path / "m/m_b.mtx").write_text(BANNER + "1 1 1\n1 1 8\n")
    with tarfile.open(tmp_path / "m.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "m", "m")
    assert files.read(tmp_path / "m.tar.gz", Wanted()).A.toarray() == 7


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.mtx", BANNER + "2 2 3\n1 1 3\n2 1 1\n1 2 1\n", "this has both"),
        ("a.mtx", BANNER + "1 1 1\n1 1 3,5\n", "'3,5'"),
        ("a.mtx", BANNER + "1 1 1\n1 1 3.0+100\n", r"'3.0\+100'"),
        ("a.mtx", BANNER + "1 1 1\n1 1 3 5\n", "not what the first line says"),
        ("a.mtx", BANNER.replace("real", "integer") + "1 1 1\n1 1 3.5\n", "integer"),
        ("a.mtx", BANNER.replace("real", "integer") + "1 1 1\n1 1 3e2\n", "integer"),
        ("a.mtx", BANNER.replace("coordinate", "array") + "2 2\n3\n1\n1\n4\n", "(?i)too many"),
        ("a.zip", zipped({"a.csv": "", "b.csv": ""}), "holds 'a.csv' and 'b.csv'"),
        ("a.xls", "", "xls files are not read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, content, name=name)
