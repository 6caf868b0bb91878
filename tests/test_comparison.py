import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr

import jaxgd
from jaxgd import Status, compare

BOWL = jaxgd.quadratic([1, 9], [1, 9])
VALLEY = jaxgd.objective(lambda x: jnp.cosh(x[0]) + 4 * x[1] ** 2, [1.0, 1.0])


def test_constructors_are_tuned_and_failures_recorded(compilations, tmp_path):
    def broken(step_size):
        raise RuntimeError("no such kernel")

    methods = {"tuned": jaxgd.gd, "given": jaxgd.gd(0.1), "wild": jaxgd.gd(1), "broken": broken}
    found = compare({"bowl": BOWL}, methods, max_steps=200).sel(problem="bowl")
    assert found.status.values.tolist() == [0, 0, Status.DIVERGED, Status.FAILED]
    assert found.message.values[-1] == "RuntimeError: no such kernel"
    # After the first step only the flat mode is left, with a gradient of 0.9ᵏ.
    assert found.steps[1] == np.ceil(np.log(1e-6 * 82**0.5) / np.log(0.9))
    alpha, k = np.ogrid[0.1:0.22:500j, :200]
    reached = np.hypot((1 - alpha) ** k, 9 * (1 - 9 * alpha) ** k) <= 1e-6 * 82**0.5
    assert found.steps[0] == reached.any(axis=0).argmax()
    assert (found.seconds[:3] > 0).all() and found.seconds[3].isnull()
    assert (found.tuning_evaluations > 0).values.tolist() == [True, False, False, False]
    assert compilations.count("jit(advance)") <= 3  # one for each thread that may want it at once
    assert jaxgd.best(found, "gradient_evaluations").method == "tuned"
    found.to_netcdf(tmp_path / "found.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "found.nc"), found)


def test_a_search_that_finds_nothing_reports_its_nearest_run():
    found = compare({"bowl": BOWL}, {"gd": jaxgd.gd}, max_steps=3).squeeze()
    assert (found.status, found.steps) == (Status.MAX_STEPS, 3)
    assert found.value == jaxgd.solve(BOWL, jaxgd.gd(float(found.step_size)), steps=3).value < -4


@pytest.mark.slow
@pytest.mark.promotes("optax")
@pytest.mark.parametrize("x64", [False, True])
def test_every_cell_is_what_solve_gives(x64, compilations):
    methods = {
        "adam": optax.adam,
        "heavy ball": jaxgd.heavy_ball,
        "lbfgs": optax.lbfgs,
        "chebyshev": jaxgd.chebyshev,
        "default": None,
    }
    with jax.enable_x64(x64):
        valley = VALLEY.starting_at([1.0, 1.0])
        found = compare({"valley": valley}, methods, tol=1e-4).sel(problem="valley")
        assert compilations.count("jit(advance)") <= 4
        sizes, momentum = found.step_size.values.tolist(), float(found.momentum[1])
        again = optax.adam(sizes[0]), jaxgd.heavy_ball(sizes[1], momentum), optax.lbfgs(), None
        for name, method in zip(("adam", "heavy ball", "lbfgs", "default"), again, strict=True):
            run, cell = jaxgd.solve(valley, method, tol=1e-4), found.sel({"method": name})
            assert cell.status == run.status == Status.CONVERGED
            for count in ("steps", "function_evaluations", "gradient_evaluations"):
                assert cell[count] == getattr(run, count)
    assert found.dtype == ("float64" if x64 else "float32")
    assert found.status.loc["chebyshev"] == Status.FAILED  # it needs a quadratic


def test_runs_of_a_fixed_length_with_a_metric_and_a_history():
    options = {"metrics": {"miss": lambda x: abs(x[0] - 0.75)}, "history": "miss", "steps": 1}
    found = compare({"a": jaxgd.quadratic([1], [1])}, {"gd": jaxgd.gd}, metric="miss", **options)
    assert found.step_size.item() == pytest.approx(0.75, 0.003)
    np.testing.assert_allclose(found.history_miss.squeeze(), [0.75, 0], atol=0.003)


def test_a_record_that_does_not_fit_the_others_is_a_failure():
    problems = {"vector": BOWL, "number": jaxgd.objective(jnp.square, 1.0)}
    found = compare(problems, {"gd": jaxgd.gd(0.1)}, steps=1, history="x").squeeze()
    assert found.status.values.tolist() == [Status.COMPLETED, Status.FAILED]
    assert "different numbers of dimensions" in found.message.values[1]


@pytest.mark.parametrize(
    ("problems", "methods", "options", "message"),
    [
        ([BOWL], {"a": None}, {}, "problems must be a dict"),
        ({"f": jnp.sum}, {"a": None}, {}, r"problems\['f'\] must be a jaxgd problem"),
        ({"f": BOWL}, {}, {}, "methods is empty"),
        ({"f": BOWL}, {"a": "adam"}, {}, r"methods\['a'\] must be"),
        ({"f": BOWL}, {"a": None}, {"metrics": {"momentum": jnp.sum}}, "already has a 'momentum'"),
        ({"f": BOWL}, {"a": None}, {"tol": -1}, "tol must be"),
        ({"f": BOWL}, {"a": None}, {"metric": "loss"}, "there is no 'loss'"),
    ],
)
def test_bad_arguments_are_raised(problems, methods, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(problems, methods, **options)
