import json
import os
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose

import jaxgd
from jaxgd.cli.main import main
from jaxgd.diagnosis import forecasts
from tests.test_assert_contraction import TwoPercentOff
from tests.test_diagnosis import UNEVEN, Y, kappa_of


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sweep(*arguments):
    return main(["sweep", *map(str, arguments)])


def test_the_default_sweep(capsys):
    assert sweep() == 0
    assert "checked 65,536 of 65,536 runs" in capsys.readouterr().out
    assert matplotlib.image.imread("results/sweep.png").std() > 0.1
    runs = xr.load_dataset("results/sweep.nc")
    marks, kappa = jaxgd.landmarks(runs), runs.kappa
    assert runs.steps.shape == (64, 1024)
    assert_allclose(marks.predicted_best_step, 2 / (1 + 1 / kappa), rtol=1e-5)
    assert_allclose(1 - marks.predicted_best_rate, 2 / (kappa + 1), rtol=0.01)
    assert_allclose(marks.best_step, 2 / (1 + 1 / kappa), rtol=0.02)
    assert_allclose([marks.edge, marks.predicted_edge], 2, rtol=5e-4)


@pytest.mark.slow
def test_california_edge(data_folder, capsys):
    features = ["MedInc", "HouseAge", "AveRooms", "AveBedrms"]
    table = data_folder / "california_housing.csv"
    assert sweep("--data", table, "--target", "MedHouseVal", "--features", *features) == 0
    report = capsys.readouterr().out
    assert "without an intercept" in report
    row = next(line for line in report.splitlines() if "23,387" in line)
    assert row.split()[-2:] == ["1.970e-3", "1.970e-3"]


@pytest.mark.slow
def test_matrix(data_folder):
    path = data_folder / "spd" / "nos4.mtx"
    assert sweep("--matrix", path, "--method", "heavy-ball", "--momentum", 0.5) == 0
    L = np.linalg.eigvalsh(scipy.io.mmread(path, spmatrix=False).toarray())[-1]
    assert jaxgd.landmarks(xr.load_dataset("results/sweep.nc")).edge == pytest.approx(
        3 / L, rel=1e-3
    )


def test_every_mode_of_a_symmetric_looking_matrix_counts(capsys):
    scipy.io.mmwrite("chain.mtx", 2 * np.eye(4) - np.eye(4, k=1) - np.eye(4, k=-1))
    assert sweep("--matrix", "chain.mtx") == 0
    assert capsys.readouterr().out.count(f"{1 / (1 + np.cos(np.pi / 5)):.4f}") == 2


def test_names_stay_text_and_earlier_results_stay(tmp_path, capsys):
    table = tmp_path / r"[bold]$\oops$.csv"
    table.write_text("x,y\n1,2\n2,3\n4,4\n")
    for _ in range(2):
        assert (
            sweep("--data", table, "--target", "y", "--intercept", "--step-size", 0.01, 0.3, 9) == 0
        )
    assert table.name in capsys.readouterr().out
    assert len(list((tmp_path / "results").iterdir())) == 4


@pytest.mark.slow
def test_a_faulty_method_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(jaxgd, "heavy_ball", TwoPercentOff)
    assert sweep("--method", "heavy_ball", "--kappa", 5, 5, 1, "--step-size", 1, 1, 1) == 1
    assert "Verification failed" in capsys.readouterr().err


@pytest.fixture
def table(tmp_path):
    header = "a,[b]b[/b],c,d,y"
    np.savetxt("table.csv", np.c_[UNEVEN, Y], delimiter=",", header=header, comments="")
    return ["table.csv", "--target", "y"]


@pytest.fixture
def record(capsys):
    def run(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


def test_diagnose_says_which_model_it_fitted(table, record, capsys):
    assert_allclose(record("diagnose", *table, "--no-intercept")["kappa"], kappa_of(UNEVEN))
    found = record("diagnose", *table, "--features", "a", "c", "d")
    assert_allclose(found["kappa"], kappa_of(np.c_[UNEVEN[:, [0, 2, 3]], np.ones(200)]))
    assert found["model"] == "least squares with an intercept"
    assert main(["diagnose", *table, "--no-intercept", "--verify"]) == 0
    report = capsys.readouterr().out
    assert all(part in report for part in ("without an intercept", "[b]b[/b]", "Confirmed by 9"))


def test_a_contradicted_forecast_fails_the_command(table, record, monkeypatch):
    monkeypatch.setattr(forecasts, "_FOR_QUADRATICS", {"heavy_ball": (TwoPercentOff, {})})
    assert record("diagnose", *table, "--no-intercept", "--verify", status=1)["confirmed"] is False


def test_arrays_and_matrices(record):
    A = UNEVEN.T @ UNEVEN
    np.savez("data.npz", X=UNEVEN, y=Y)
    np.savez("system.npz", A=A, b=np.ones(4))
    scipy.sparse.save_npz("sparse.npz", scipy.sparse.csr_array(A))
    scipy.io.mmwrite("matrix.mtx", A)
    for arguments in ("data.npz --no-intercept", "system.npz", "sparse.npz", "matrix.mtx"):
        assert_allclose(record("diagnose", *arguments.split())["kappa"], kappa_of(UNEVEN))
    scipy.io.mmwrite("singular.mtx", np.ones((4, 4)))
    assert [record("diagnose", "singular.mtx")[key] for key in ("kappa", "rank")] == [None, 1]


def test_two_labels_get_the_logistic_model(tmp_path, record):
    (tmp_path / "two.csv").write_text("x,y\n-2,no\n1,yes\n3,yes\n")
    found = record("diagnose", "two.csv", "--target", "y")
    assert (found["model"], found["separable"]) == ("logistic regression with an intercept", True)
    found = record("diagnose", "two.csv", "--target", "y", "--model", "least-squares")
    assert (found["model"], found["separable"]) == ("least squares with an intercept", False)


def test_compare(table, record):
    arguments = ["compare", *table, "--no-intercept", "--methods", "gd", "chebyshev", "--max-steps"]
    found = record(*arguments, 500)
    winner, loser = found["results"]
    assert (winner["method"], winner["status"]) == ("chebyshev", "converged")
    assert (loser["status"], loser["steps"]) == ("max_steps", 500)
    assert_allclose(winner["value"], np.linalg.lstsq(UNEVEN, Y)[1] / 400)
    assert matplotlib.image.imread(found["figure"]).std() > 0.05
    assert record(*arguments, 500, "--tol", 0, status=1)["figure"] != found["figure"]


def test_sweep_as_json(table, record):
    found = record("sweep", *table, "--step-size", 1e-4, 3e-3, 30)
    edge = 2 * 200 / np.linalg.norm(UNEVEN, 2) ** 2
    assert_allclose(found["landmarks"][0]["edge"], edge, rtol=1e-4)
    assert (found["verified"], sum(found["statuses"].values())) == (True, 30)


@pytest.mark.parametrize("command", ["", "diagnose", "compare", "sweep"])
def test_help_has_examples_and_needs_no_jax(command, monkeypatch):
    monkeypatch.undo()
    line = [sys.executable, "-X", "importtime", "-m", "jaxgd", *command.split(), "--help"]
    shown = subprocess.run(line, capture_output=True, check=True, encoding="utf-8")
    assert f"examples:\n  jaxgd {command}" in shown.stdout
    imported = {line.split()[-1] for line in shown.stderr.splitlines()}
    assert "argparse" in imported
    assert not {"jax", "numpy"} & imported


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep --kappa 0.5 10 4", "--kappa must be finite and at least 1"),
        ("sweep --step-size 2 1 5", "FROM must be below TO"),
        ("sweep --kappa 2 9 1e6", "more than 16,777,216 runs"),
        ("sweep --momentum 0.5", "--momentum needs"),
        ("sweep --device tpu", "JAX finds no 'tpu'"),
        ("sweep --target y", "--target goes with a table"),
        ("sweep --data latin.csv", "a table needs --target"),
        ("sweep --data latin.csv --target y", "latin.csv: this is not UTF-8"),
        ("sweep --matrix absent.mtx", "absent.mtx: there is no such file"),
        ("sweep --matrix latin.csv", "latin.csv: "),
        ("sweep saddle.mtx", "must be positive semidefinite"),
        ("sweep huge.mtx", "the limit is"),
        ("diagnose", "name the FILE"),
        ("diagnose skew.mtx", "must be symmetric"),
        ("diagnose saddle.mtx --l2 1", "--l2 goes with a table"),
        ("diagnose saddle.mtx --tol 2", "--tol must be between"),
        ("diagnose table.csv --target y --model logistic", "'y' has 200"),
        ("diagnose table.csv --target y --features a A", "names 'a' twice"),
        ("diagnose table.csv --target y --encoding klingon", "unknown encoding"),
        ("diagnose text.npz", "not an .npz archive"),
        ("diagnose ragged.npz", "'X' must have a row for each entry of 'y'"),
        ("diagnose ragged.npz --target z", "there is no array 'z'"),
        ("compare saddle.mtx --kappa 5", "--kappa does not apply"),
        ("compare saddle.mtx --methods gd", "gd needs a minimiser"),
    ],
)
def test_mistakes_get_one_line(tmp_path, table, capsys, arguments, message):
    (tmp_path / "latin.csv").write_bytes("größe,y\n1,2\n".encode("latin-1"))
    (tmp_path / "text.npz").write_text("1,2\n")
    banner = "%%MatrixMarket matrix coordinate real general\n"
    (tmp_path / "huge.mtx").write_text(f"{banner}{10**9} {10**9} 1\n1 1 1\n")
    scipy.io.mmwrite("saddle.mtx", np.diag([1.0, -1]))
    scipy.io.mmwrite("skew.mtx", np.array([[1.0, 2], [0, 1]]))
    np.savez("ragged.npz", X=np.ones((3, 2)), y=np.ones(4))
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_a_second_run_of_a_command_compiles_nothing(tmp_path):
    cache = tmp_path / "cache"
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "JAX_EXPLAIN_CACHE_MISSES": "1"}
    command = [sys.executable, "-m", "jaxgd", "sweep", "--kappa", "2", "9", "2", "--dim", "2"]
    options = {"env": environment, "cwd": tmp_path, "capture_output": True, "text": True}
    first, second = (subprocess.run(command, **options) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "PERSISTENT COMPILATION CACHE MISS" in first.stderr
    assert "PERSISTENT COMPILATION CACHE MISS" not in second.stderr
    assert any((cache / "jaxgd").rglob("*advance*"))
