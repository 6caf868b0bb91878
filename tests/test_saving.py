"""A plain `to_netcdf` saves all of a sweep."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxgd


def test_names_and_types_survive_a_file(tmp_path):
    def loss(x, state):
        return jnp.sum(abs(x["a/b"] - 1j) ** 2), {"key": jax.random.split(state["key"])[0]}

    def problem(tokens, label, flag):
        return jaxgd.objective(
            loss, {"a/b": jnp.zeros(2, complex)}, state={"key": jax.random.key(7)}
        )

    def method(α):  # noqa: PLC2401
        return jaxgd.gd(α)

    grid = {"α": [0.25, 0.5], "tokens": [10**10], "label": ["κ"], "flag": True}
    runs = jaxgd.sweep(problem, method, grid, steps=1, keep_params=True)
    runs.to_netcdf(tmp_path / "runs.nc")
    saved = xr.load_dataset(tmp_path / "runs.nc")
    xr.testing.assert_identical(saved, runs)
    cell = saved.sel({"α": 0.25, "tokens": 10**10, "label": "κ"})
    np.testing.assert_allclose(cell["x.a.b"], [0.5j, 0.5j])
    key = jax.random.wrap_key_data(cell["state.key"].values)
    assert key == jax.random.split(jax.random.key(7))[0]
    # Only NetCDF-4, which is HDF5, has room for a variable over 2 GiB.
    assert (tmp_path / "runs.nc").read_bytes().startswith(b"\x89HDF")


def test_a_grid_with_a_slash_and_a_huge_integer_is_saved(tmp_path):
    def method(**settings):
        return jaxgd.gd(settings["opt/lr"])

    sweep = jaxgd.quadratic([1], x0=[4]), method, {"opt/lr": [0.25, 0.5], "entropy": 2**100 + 1}
    runs = jaxgd.sweep(*sweep, steps=1)
    assert jaxgd.solve_cell(*sweep, jaxgd.best(runs)).x == 2
    runs.to_netcdf(tmp_path / "runs.nc")
    saved = xr.load_dataset(tmp_path / "runs.nc")
    assert (saved.value.sel({"opt.lr": 0.5}), int(saved.entropy.item())) == (2, 2**100 + 1)
    with pytest.raises(ValueError, match=r"already has a 'opt\.lr'"):
        jaxgd.sweep(*sweep[:2], sweep[2] | {"opt.lr": 1}, steps=1)


def test_one_result_never_replaces_another():
    metrics = {"val/loss": jnp.sum, "val.loss": jnp.max}
    with pytest.raises(ValueError, match=r"both be named 'val\.loss'"):
        jaxgd.sweep(
            jaxgd.quadratic([1, 2]), jaxgd.gd, {"step_size": [0.1]}, steps=1, metrics=metrics
        )
