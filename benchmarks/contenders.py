"""Each library's way to run a sweep, written as its best user would.

The peers get hand-written gradients, one flat `jit(vmap(...))` and the widest vectors. Each
tests a gradient as it steps away from it, which is fastest, and so counts one step more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix

import jaxgd
from benchmarks.workloads import Sweep
from jaxgd import sweep as run_sweep  # by name, or the first call would pay for importing it

Function = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # the value and the gradient


class Answer(NamedTuple):
    converged: Any
    steps: Any
    value: Any


def _tol() -> float:
    return 1e-6 if jax.enable_x64.value else 1e-3


def _problem(sweep: Sweep) -> Any:
    if sweep.kappas is not None:
        return jaxgd.conditioned_quadratic
    if sweep.logistic:
        return jaxgd.logistic(*sweep.table, l2=1 / len(sweep.table[1]))
    return jaxgd.quadratic(*sweep.matrix) if sweep.matrix else jaxgd.least_squares(*sweep.table)


def with_jaxgd(sweep: Sweep) -> Callable[[], Answer]:
    """The whole public call: building the problem, the statuses, the rates and the Dataset."""
    grid: dict[str, Any] = {"step_size": sweep.step_sizes}
    if sweep.kappas is not None:
        grid = {"kappa": sweep.kappas, **grid, "dim": sweep.dim}
    if sweep.momentum is not None:
        grid["momentum"] = sweep.momentum

    def call() -> Answer:
        problem = _problem(sweep)
        method = jaxgd.gd if sweep.momentum is None else jaxgd.heavy_ball
        runs = run_sweep(
            problem, method, grid, tol=_tol(), max_steps=sweep.max_steps, progress=False
        )
        status, steps, value = (runs[name].values.ravel() for name in ("status", "steps", "value"))
        return Answer(status == jaxgd.Status.CONVERGED, steps, value)

    return call


def _quadratic(times: Callable[[jax.Array], jax.Array], b: jax.Array, floor: Any = 0) -> Function:
    def function(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        product = times(x)
        return jnp.sum(x * (product / 2 - b)) + floor, product - b

    return function


def _as_given(sweep: Sweep, kappa: jax.Array, *data: jax.Array) -> Function:
    if sweep.kappas is not None:
        eigenvalues = kappa ** jnp.linspace(-1, 0, sweep.dim)
        return _quadratic(lambda x: eigenvalues * x, eigenvalues)
    if sweep.matrix:
        return _quadratic(lambda x: x @ data[0], data[1])
    X, y = data

    def squares(w: jax.Array) -> tuple[jax.Array, jax.Array]:
        residual = X @ w - y
        return jnp.mean(residual**2) / 2, residual @ X / len(y)

    def cross_entropy(w: jax.Array) -> tuple[jax.Array, jax.Array]:
        margins = y * (X @ w)
        value = jnp.sum(jax.nn.softplus(-margins)) + w @ w / 2
        return value / len(y), (w - (y * jax.nn.sigmoid(-margins)) @ X) / len(y)

    return cross_entropy if sweep.logistic else squares


def _diagonalised(sweep: Sweep, _: jax.Array, A: jax.Array, b: jax.Array) -> Function:
    floor = 0
    if sweep.table:
        A, b, floor = A.T @ A / len(b), b @ A / len(b), jnp.mean(b**2) / 2
    eigenvalues, vectors = jnp.linalg.eigh(A)
    return _quadratic(lambda z: eigenvalues * z, b @ vectors, floor)


_PEER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    # Whole loops as CUDA graphs, which spares the peers their round trip at every step.
    "gpu": {
        "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE,CONDITIONAL",
        "xla_gpu_graph_min_graph_size": 2,
    },
}


def peer_jit(fn: Callable[..., Any]) -> Any:
    return jax.jit(fn, compiler_options=_PEER_OPTIONS.get(jax.default_backend()))


def _peer(run: Callable[..., Answer], make: Callable[..., Function] = _as_given) -> Any:
    def prepare(sweep: Sweep) -> Callable[[], Answer]:
        def one(kappa: jax.Array, step_size: jax.Array, data: tuple[jax.Array, ...]) -> Answer:
            function, x0 = make(sweep, kappa, *data), jnp.zeros(sweep.dim)
            optimizer, start = (
                optax.sgd(step_size, sweep.momentum),
                jnp.linalg.norm(function(x0)[1]),
            )
            return run(function, x0, optimizer, start, sweep.max_steps)

        compiled = peer_jit(jax.vmap(one, (0, 0, None)))
        axes = np.meshgrid(
            [1.0] if sweep.kappas is None else sweep.kappas, sweep.step_sizes, indexing="ij"
        )
        arguments = jax.device_put((*(axis.ravel() for axis in axes), sweep.matrix or sweep.table))
        return lambda: jax.device_get(compiled(*arguments))

    return prepare


def _undecided(norm: jax.Array, start: jax.Array) -> jax.Array:
    return (norm > _tol() * start) & (norm < 1e6 * start)


def optax_loop(
    function: Function, x0: jax.Array, optimizer: Any, start: jax.Array, budget: int
) -> Answer:
    def step(carry: Any) -> Any:
        count, x, state, _ = carry
        grad = function(x)[1]
        update, state = optimizer.update(grad, state)
        return count + 1, x + update, state, jnp.linalg.norm(grad)

    def running(carry: Any) -> jax.Array:
        return (carry[0] <= budget) & _undecided(carry[3], start)

    count, x, _, norm = jax.lax.while_loop(running, step, (0, x0, optimizer.init(x0), start))
    return Answer(norm <= _tol() * start, count - 1, function(x)[0])


class _UntilSmallGradient(optimistix.OptaxMinimiser):
    """optimistix stops on small steps; this stops on the gradient norm, which the state holds."""

    def terminate(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
        return ~_undecided(state.opt_state[0], args), optimistix.RESULTS.successful


def _optimistix(
    function: Function, x0: jax.Array, optimizer: Any, start: jax.Array, budget: int
) -> Answer:
    def loss(x: jax.Array, _: Any) -> jax.Array:
        value, grad = jax.lax.stop_gradient(function(x))
        return value + jnp.sum(grad * (x - jax.lax.stop_gradient(x)))

    watch = optax.GradientTransformation(lambda _: start, lambda g, *_: (g, jnp.linalg.norm(g)))
    solver = _UntilSmallGradient(optax.chain(watch, optimizer), rtol=0, atol=0)
    result = optimistix.minimise(loss, solver, x0, start, max_steps=budget + 1, throw=False)
    converged = result.state.opt_state[0] <= _tol() * start
    return Answer(converged, result.stats["num_steps"] - 1, function(result.value)[0])


def _jaxopt(
    function: Function, x0: jax.Array, optimizer: Any, start: jax.Array, budget: int
) -> Answer:
    import jaxopt  # noqa: PLC0415 (it is unmaintained, and the other peers run without it)

    solver = jaxopt.OptaxSolver(
        function,
        optimizer,
        value_and_grad=True,
        maxiter=budget + 1,
        tol=_tol() * start,
        implicit_diff=False,
        unroll=False,
    )
    x, state = solver.run(x0)
    return Answer(state.error <= _tol() * start, state.iter_num - 1, function(x)[0])


BY_HAND = "optax, diagonalised by hand"
"""Not a peer: it shows how much of jaxgd's lead is left when its algebra is copied."""

CONTENDERS = {
    "jaxgd": with_jaxgd,
    "optax": _peer(optax_loop),
    "optimistix": _peer(_optimistix),
    "jaxopt": _peer(_jaxopt),
    BY_HAND: _peer(optax_loop, _diagonalised),
}


def check_agreement(ours: Answer, theirs: Answer) -> None:
    """The same runs converge, at the same step and to the same value.

    Rounding may move one stop in a thousand by a step; in float32, one in fifty by three.
    """
    most, share, rtol = (3, 0.02, 1e-4) if ours.value.dtype == np.float32 else (1, 1e-3, 1e-8)
    both = ours.converged & theirs.converged
    gaps = np.abs(ours.steps - theirs.steps)[both]
    if not both.any() or (ours.converged != theirs.converged).any():
        raise AssertionError(
            f"{ours.converged.sum()} runs converged, against {theirs.converged.sum()}"
        )
    if gaps.max() > most or gaps.mean() > share:
        raise AssertionError(
            f"{np.count_nonzero(gaps)} runs stop at another step, by up to {gaps.max()}"
        )
    np.testing.assert_allclose(ours.value[both], theirs.value[both], rtol=rtol)
