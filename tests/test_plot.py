import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import plot

HESSIAN = np.array([[3.0, 2], [2, 6]])  # eigenvalues 2 and 7
PROBLEM = jaxgd.quadratic(HESSIAN, x0=[2, 1])
ODD_NAME = r"_$\oops$"


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    ax.figure.draw_without_rendering()  # fails if a name is taken for mathematics


@pytest.fixture(scope="module")
def runs():
    def run(step_size):
        history = ["x", "grad_norm"]
        return jaxgd.solve(PROBLEM, jaxgd.gd(step_size), tol=1e-6, max_steps=60, history=history)

    return {ODD_NAME: run(0.2), "slow": run(0.01), "wild": run(0.5)}


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def iterates(step_size, count):
    step = np.eye(2) - step_size * HESSIAN
    return np.array([np.linalg.matrix_power(step, k) @ [2, 1] for k in range(count)])


def test_convergence(runs, ax):
    assert plot.convergence(runs, ax) is ax
    assert legend(ax) == [ODD_NAME, "slow (unfinished)", "wild (diverged)", "predicted"]
    assert len({(line.get_marker(), line.get_markerfacecolor()) for line in ax.lines[::2]}) == 3
    for line in ax.lines[:2]:
        expected = np.linalg.norm(iterates(0.2, runs[ODD_NAME].steps + 1) @ HESSIAN, axis=1)
        assert_allclose(line.get_ydata(), expected)


def test_a_run_that_lands_on_the_solution_stays_in_view(ax):
    run = jaxgd.solve(jaxgd.quadratic([2], [2]), jaxgd.gd(0.5), tol=1e-6, history=True)
    plot.convergence(run, ax)
    assert legend(ax)[0] == "measured, exactly 0"
    assert ax.get_ylim()[0] < ax.lines[0].get_ydata()[-1] < 2


def test_paths_keep_the_frame_when_a_run_blows_up(runs, ax):
    plot.paths(runs, ax)
    assert_allclose(ax.lines[0].get_xydata()[:9], iterates(0.2, 9))
    assert np.abs(ax.get_ylim()).max() < 100 < np.nanmax(runs["wild"].history["x"])
    u, v = max(ax.collections[0].allsegs[3], key=len).T
    loss = (3 * u**2 + 4 * u * v + 6 * v**2) / 2
    assert_allclose(loss, ax.collections[0].levels[3], rtol=0.02)


def test_modes(runs, ax):
    plot.modes(runs["slow"], ax)
    k = np.arange(61)[:, None]
    expected = np.array([3, 4]) / 5**0.5 * np.array([0.98, 0.93]) ** k
    for pair in (ax.lines[:2], ax.lines[2:]):
        assert_allclose(np.transpose([line.get_ydata() for line in pair]), expected)


def test_spectrum(ax):
    plot.spectrum({ODD_NAME: PROBLEM, "saddle": [4, 0, -1]}, ax)
    assert_allclose(ax.lines[0].get_ydata(), [2, 7])
    assert legend(ax)[::2] == [f"{ODD_NAME}: κ = 3.5", "saddle: 1 zero"]


@pytest.mark.parametrize("draw", [plot.phase_diagram, plot.rates])
def test_a_sweep_with_a_labelled_axis(draw, ax):
    grid = {"problem": {ODD_NAME: PROBLEM, "b": PROBLEM}, "step_size": [0.01, 0.2, 0.5]}
    draw(jaxgd.sweep(lambda problem: problem, jaxgd.gd, grid, tol=1e-6, max_steps=60), ax)
    assert {"unfinished", "diverged"} < set(legend(ax))


def test_a_missing_history_is_named(runs, ax):
    with pytest.raises(ValueError, match="solve with history='value'"):
        plot.convergence(runs, ax, metric="value")
