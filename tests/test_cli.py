import matplotlib.image
import numpy as np
import pytest
import scipy.io
import xarray as xr
from numpy.testing import assert_allclose

import jaxgd
from jaxgd.cli import sweep as command
from jaxgd.cli.main import main
from tests.test_assert_contraction import TwoPercentOff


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


def test_california_edge(data_folder, capsys):
    features = ["MedInc", "HouseAge", "AveRooms", "AveBedrms"]
    table = data_folder / "california_housing.csv"
    assert sweep("--data", table, "--target", "MedHouseVal", "--features", *features) == 0
    row = next(line for line in capsys.readouterr().out.splitlines() if "23,387" in line)
    assert row.split()[-2:] == ["1.970e-3", "1.970e-3"]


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


def test_a_faulty_method_fails_the_command(monkeypatch, capsys):
    monkeypatch.setitem(command._METHODS, "heavy_ball", (TwoPercentOff, "Faulty"))
    assert sweep("--method", "heavy_ball", "--kappa", 5, 5, 1, "--step-size", 1, 1, 1) == 1
    assert "Verification failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--kappa 0.5 10 4", "--kappa must be finite and at least 1"),
        ("--step-size 2 1 5", "FROM must be below TO"),
        ("--kappa 2 9 1e6", "more than 16,777,216 runs"),
        ("--momentum 0.5", "--momentum needs"),
        ("--device tpu", "JAX finds no 'tpu'"),
        ("--target y", "--target goes with --data"),
        ("--data latin.csv", "--data needs --target"),
        ("--data latin.csv --target y", "latin.csv: this is not UTF-8"),
        ("--matrix absent.mtx", "absent.mtx: there is no such file"),
        ("--matrix latin.csv", "latin.csv: "),
        ("--matrix saddle.mtx", "must be positive semidefinite"),
        ("--matrix skew.mtx", "must be symmetric"),
    ],
)
def test_mistakes_get_one_line(tmp_path, capsys, arguments, message):
    (tmp_path / "latin.csv").write_bytes("größe,y\n1,2\n".encode("latin-1"))
    scipy.io.mmwrite("saddle.mtx", np.diag([1.0, -1]))
    scipy.io.mmwrite("skew.mtx", np.array([[1.0, 2], [0, 1]]))
    assert sweep(*arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "results").exists()
