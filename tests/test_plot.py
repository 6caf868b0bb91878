import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status, plot
from jaxgd.plot import phases
from jaxgd.theory.spectra import SpectralDensity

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


def table(**coords):
    """Runs of 20 steps whose value falls in a line from 9 to (1 + log₁₀ α)² + 1 + the others."""
    zero = sum(0 * xr.DataArray(range(len(v)), dims=name) for name, v in coords.items())
    runs = xr.Dataset({"steps": zero + 20, "status": zero + Status.COMPLETED}, coords)
    runs["value"] = (1 + np.log10(runs.learning_rate)) ** 2 + 1 + zero
    for name in runs.status.dims:
        runs["value"] += 0 if name == "learning_rate" else runs[name]
    runs = runs.assign_coords(iteration=[0, 8, 16])
    runs["history_value"] = 9 + (runs.value - 9) * runs.iteration / 20
    return runs.assign_attrs(fixed_steps=20)


RATES = [0.001, 0.01, 0.1, 1.0]


@pytest.fixture(scope="module")
def kappa_map():
    grid = {"kappa": [10.0, 100.0], "step_size": np.linspace(0.1, 2.2, 22), "dim": 2}
    return jaxgd.sweep(jaxgd.conditioned_quadratic, jaxgd.gd, grid, tol=1e-6, max_steps=1000)


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([10, 100], "log"),
        ([1, 2, 4], "log"),
        ([1, 50, 100], "linear"),
        ([0.9, 0.99], "linear"),
        ([0, 0.01, 0.1, 1], "symlog"),
        ([0.1], "linear"),
    ],
)
def test_an_axis_is_drawn_on_the_scale_of_its_values(values, scale, ax):
    plot.phase_diagram(table(width=values, learning_rate=RATES), ax)
    low, high = ax.get_ylim()
    assert ax.get_yscale() == scale and low < values[0] and high > values[-1]
    assert low > 0 or values[0] == 0


def test_the_edge_does_not_stretch_the_axis_of_rates(kappa_map, ax):
    near = kappa_map.assign(predicted_rate=kappa_map.predicted_rate.clip(max=1 - 1e-9))
    plot.rates(near.assign(rate=near.rate.clip(max=1 - 1e-16)), ax)
    assert 1e-4 < ax.get_ylim()[0] < 1e-3  # the slowest run has αμ = 1e-3


@pytest.mark.parametrize("rows", [1, 2])
def test_legends_stay_on_a_plain_figure(kappa_map, runs, rows):
    named = {"a name that is far too long for the figure " * 2: runs["slow"], **runs}
    for draw, shown in ((plot.phase_diagram, kappa_map), (plot.convergence, named)):
        figure = Figure(figsize=(5, 4 * rows))
        axes = figure.subplots(rows, squeeze=False)[:, 0]
        boxes = [draw(shown, ax).get_legend().get_window_extent() for ax in axes]
        assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
        assert rows == 1 or boxes[0].y0 > axes[1].bbox.y1


def test_facets_share_a_scale_and_average_seeds():
    runs = table(depth=[0, 10], width=[0, 1, 2], learning_rate=RATES, seed=[0, 2])
    runs.status.loc[10, 2, 1.0, 2] = Status.PRUNED
    axes = plot.phase_diagram(runs, Figure().subplots(1, 2), per="depth")
    meshes = [ax.collections[0] for ax in axes]
    assert [ax.get_title() for ax in axes] == ["depth = 0", "depth = 10"]
    assert {(mesh.norm.vmin, mesh.norm.vmax) for mesh in meshes} == {(2, 18)}
    assert_allclose(meshes[0].get_array()[0], [6, 3, 2, 3])
    assert np.argwhere(meshes[1].get_array().mask).tolist() == [[2, 3]]
    assert legend(axes[1]) == ["pruned"]


def test_unfinished_runs_that_have_a_metric_are_hatched(kappa_map, ax):
    plot.phase_diagram(kappa_map, ax, metric="rate")
    assert ax.collections[0].get_array()[1, 0] == pytest.approx(0.999)
    (hatched,) = ax.patches
    centres = [(alpha, kappa) for kappa in (10, 100) for alpha in kappa_map.step_size.values]
    covered = hatched.get_path().contains_points(centres)
    assert covered.tolist() == (kappa_map.status.values.ravel() == Status.MAX_STEPS).tolist()


def test_paired_settings_are_dots(ax):
    runs = table(learning_rate=RATES, seed=[0, 2]).rename_dims(learning_rate="trial")
    runs = runs.drop_indexes("learning_rate").assign_coords(decay=("trial", [4.0, 2, 3, 1]))
    dots = plot.phase_diagram(runs, ax).collections[0]
    assert_allclose(dots.get_offsets(), np.c_[RATES, [4, 2, 3, 1]])
    assert_allclose(dots.get_array(), [6, 3, 2, 3])
    names = legend(plot.curves(runs, Figure().subplots()))
    assert names[0] == "learning rate = 0.001, decay = 4"


def test_an_edge_without_a_closed_form_is_read_from_the_predicted_rates(ax):
    runs = table(batch_size=[1, 2], learning_rate=RATES, seed=[0, 1])
    runs["predicted_rate"] = 0.8 + runs.learning_rate / runs.batch_size
    edge = plot.phase_diagram(runs, ax).lines[0]
    assert edge.get_label() == "predicted edge of stability"
    assert_allclose(edge.get_xdata()[::3], [0.2, 0.4])
    exact = runs.assign(max_stable_step=("batch_size", [0.25, 40]))  # the second is in other units
    assert_allclose(
        plot.phase_diagram(exact, Figure().subplots()).lines[0].get_xdata()[::3], [0.25, 0.4]
    )


def test_the_certified_region_of_gradient_descent(kappa_map, ax):
    plot.phase_diagram(kappa_map, ax, certified=(0.1, 1.6))
    assert_allclose(np.unique(ax.lines[-1].get_xdata())[:-1], 2 / 1.6)


def test_a_region_is_found_from_few_probes():
    rows, columns = np.indices((90, 120))
    truth, probes = np.hypot(rows - 30, columns - 80) < 25, []
    truth |= rows > columns + 40

    def holds(cell):
        probes.append(cell)
        return truth[cell]

    assert (phases._region(holds, np.ones_like(truth)) == truth).all()
    assert len(probes) < truth.size / 6


def test_curves_average_seeds_and_end_where_their_runs_do(ax):
    runs = table(learning_rate=RATES[1:], seed=[0, 2]).assign_coords(batch_size=5)
    runs.status.loc[1.0], runs.steps.loc[1.0] = Status.PRUNED, 8
    plot.curves(runs, ax, against="data")
    assert_allclose(ax.lines[1].get_xydata(), [[0, 9], [40, 6.2], [80, 3.4], [100, 2]])
    assert_allclose(ax.lines[2].get_xydata(), [[0, 9], [40, 6.6]])
    assert legend(ax)[1:] == ["learning rate = 0.1", "learning rate = 1 (pruned)"]


def test_curves_leave_out_the_cells_that_where_dropped(ax):
    runs = table(learning_rate=RATES[:2])
    plot.curves(runs.where(runs.learning_rate == RATES[1]), ax)
    assert [len(line.get_xdata()) for line in ax.lines] == [0, 4]


def test_one_cell_against_its_evaluations(ax):
    cell = table(learning_rate=RATES).sel(learning_rate=0.1).assign(gradient_evaluations=50)
    with pytest.raises(ValueError, match="needs a history of"):
        plot.curves(cell, ax, against="evaluations")
    cell["history_gradient_evaluations"] = "iteration", [1, 20, 45]
    assert_allclose(
        plot.curves(cell, ax, against="evaluations").lines[0].get_xdata()[-2:], [45, 50]
    )


def test_many_curves_are_coloured_by_a_setting(ax):
    plot.curves(table(width=[0, 1, 2], learning_rate=RATES), ax, by="width")
    colours = np.reshape([line.get_color() for line in ax.lines], (3, 4))
    assert (colours == colours[:, :1]).all() and len(set(colours[:, 0])) == 3
    assert legend(ax) == ["width = 0", "width = 1", "width = 2"]


def test_sensitivity_takes_the_best_of_the_other_axes(ax):
    runs = table(width=[0, 1], decay=[0, 3], learning_rate=RATES, seed=[0, 2])
    runs.status.loc[1, :, 1.0, 0] = runs.status.loc[1, 0, 0.1, 2] = Status.DIVERGED
    plot.sensitivity(runs, ax, per="width")
    lines = {line.get_label(): line.get_ydata() for line in ax.lines}
    assert_allclose([lines["width = 0"], lines["width = 1"]], [[6, 3, 2, 3], [7, 4, 6, np.nan]])
    stars = [line.get_xydata()[0] for line in ax.lines if line.get_marker() == "*"]
    assert_allclose(stars, [[0.1, 2], [0.01, 4]])
    assert legend(ax)[-1] == "diverged"


def test_performance_profile(ax):
    dims, status = ("problem", "method"), [[0, 0], [0, 0], [0, Status.FAILED], [2, 4]]
    costs = [[10, 30], [8, 4], [5, 0], [99, 1]]
    results = xr.Dataset({"status": (dims, status), "gradient_evaluations": (dims, costs)})
    first, second = plot.performance_profile(results.assign(method=[ODD_NAME, "b"]), ax).lines
    assert_allclose(first.get_xydata(), [[1, 0.5], [2, 0.75], [6, 0.75]])
    assert_allclose(second.get_xydata(), [[1, 0.25], [3, 0.5], [6, 0.5]])


def test_a_density_integrates_to_one(ax):
    found = SpectralDensity(np.array([[0.0, 4], [0, 4]]), np.array([[0.9, 0.1], [0.7, 0.3]]), 10, 5)
    points, heights = plot.density(found, ax).lines[0].get_data()
    assert np.trapezoid(heights, points) == pytest.approx(1)
    assert np.trapezoid(heights * (points > 2), points) == pytest.approx(0.2)
    assert legend(ax) == ["density", "edge of stability"]


@pytest.mark.parametrize(
    ("draw", "options", "message"),
    [
        (plot.phase_diagram, {}, "at most one axis besides 'learning_rate'"),
        (plot.phase_diagram, {"per": "height"}, "per: runs does not vary in 'height'"),
        (plot.phase_diagram, {"per": "depth"}, "ax must hold 2 axes"),
        (plot.phase_diagram, {"per": "depth", "certified": True}, "on a quadratic"),
        (plot.sensitivity, {"metric": "loss"}, "no 'loss'"),
        (plot.curves, {"metric": "loss"}, "no history of 'loss', only of value"),
        (plot.curves, {"against": "data"}, "minibatches"),
        (plot.curves, {"against": "time"}, "against must be"),
        (plot.performance_profile, {}, "does not vary in 'method'"),
    ],
)
def test_bad_arguments(draw, options, message, ax):
    with pytest.raises(ValueError, match=message):
        draw(table(depth=[0, 1], width=[0, 1], learning_rate=RATES), ax, **options)


def test_shared_axes_keep_every_picture_in_view():
    left, right = Figure().subplots(1, 2, sharey=True)
    runs = table(width=[0, 100], learning_rate=RATES)
    plot.sensitivity(runs.sel(width=0), left)
    right.axvline(0.1, label="the user's own")
    plot.sensitivity(runs.sel(width=100), right)
    assert left.get_ylim()[0] < 1 and 105 < left.get_ylim()[1] < 110
    assert legend(right) == ["measured", "the user's own"]


def test_the_noise_floor_and_the_step_that_ends_lowest(ax):
    runs = table(batch_size=[1, 4], learning_rate=RATES, seed=[0, 1]).assign(optimal_value=1)
    runs["predicted_rate"] = 1 - runs.learning_rate / 2 + 0 * runs.batch_size
    runs["noise_floor"] = 2 * runs.learning_rate / runs.batch_size
    runs["predicted_gap"] = runs.noise_floor + 1e-3 / runs.learning_rate
    best, *floors = plot.phase_diagram(runs, ax).lines
    assert_allclose(best.get_xdata()[::3], [0.01, 0.1])
    assert [float(text.get_text()) for text in ax.texts] == [0.001, 0.01, 0.01, 0.1, 0.1, 1]
    assert_allclose(floors[2].get_xdata()[::3], [0.05, 0.2])
    curve = plot.phase_diagram(runs.sel(batch_size=1), Figure().subplots()).lines[-1]
    assert_allclose(curve.get_ydata(), 1 + 2 * np.array(RATES))
