"""The loop compiled for the host to drive, in calls that each end soon.

Between two calls the host may hear an interrupt, save runs, or drop those that have ended.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxgd import capacity, tracing, trees
from jaxgd.solver import loop, rate
from jaxgd.solver.batch import Batch, Layout, blank_rows, unpack, unzip
from jaxgd.solver.feed import Feed
from jaxgd.solver.loop import Request, SolverState
from jaxgd.solver.run import Run
from jaxgd.solver.solution import Solution
from jaxgd.solver.staging import TracedMethod, untraced_code
from jaxgd.solver.termination import RUNNING
from jaxgd.status import Status
from jaxgd.theory.measurement import WINDOW

SECONDS_A_CALL = 0.1
_FIRST_SPAN = 4
_BYTES_TO_FETCH = 2**24  # the host rearranges this much sooner than a device compiles the code to
_compiled = tracing.Cache(48)


@dataclasses.dataclass
class _Executables:
    """The compiled programs.

    Attributes:
        state: the shapes of a call's state.
        seconds_a_step: the last estimate for one tile, which sets the length of a call.
    """

    state: SolverState
    result_bytes: int
    init: Any
    advance: Any
    finalize: Any = None
    measure: Any = None
    judge: Any = None
    seconds_a_step: float | None = None

    @functools.cached_property
    def call_bytes(self) -> int:
        uses = (p.memory_analysis() for p in (self.init, self.advance, self.finalize) if p)
        return max(use.temp_size_in_bytes + 2 * use.output_size_in_bytes for use in uses)


class Programs:
    """The loop for runs that differ only in their numbers.

    Its methods take `rows`: for a sweep, each run's row in each table, as `Batch` takes them.

    Attributes:
        device: the first of those that it runs on.
        feed: None unless the batches come from the host. A call then ends with their window.
        call_bytes: the memory that one call needs on each device, as the compiler reports it.
        state_bytes: the size of the state of one call.
        result_bytes: what one run returns on request.
    """

    def __init__(self, run: Run, layout: Layout, devices: Sequence[Any]) -> None:
        self.layout, self._devices = layout, tuple(devices[: layout.devices])
        self.device, self._records = devices[0], run.options.records
        # The loop's own window is of five single steps, which will not do for a schedule.
        self._measures_apart = layout.measures_apart or run.method.repeats_after != 1
        source = run.problem.source
        run = run if source is None else _with_window(run, None)
        numbers, skeleton = trees.split(run)
        copied = _sharding(self._devices, PartitionSpec())
        self._numbers, self.feed = _placed(numbers, copied), None
        if source is not None:
            placed, steps = skeleton.fill(self._numbers), jax.tree.leaves(run.options.max_steps)

            def place(window: Any) -> list[Any]:
                return _placed(trees.split(_with_window(placed, window))[0], copied)

            self.feed = Feed(source, place, int(np.max(steps)))
        settings = tuple(jax.config.values.values())
        kinds = tuple((kind.shape, kind.dtype, kind.weak_type) for kind in map(jax.typeof, numbers))
        key = skeleton, kinds, layout, self._devices, settings, untraced_code(run)
        self._code = _compiled.get(key, lambda: self._compile(skeleton))
        self.result_bytes = self._code.result_bytes

    @property
    def call_bytes(self) -> int:
        return self._code.call_bytes

    @functools.cached_property
    def state_bytes(self) -> int:
        return capacity.nbytes(self._code.state)

    @functools.cached_property
    def state_structure(self) -> str:
        """What two states must share for one to go on as the other, whatever their budgets."""
        state, tiles = self._code.state, len(self.layout.shape)
        own = slice(tiles - 1, -1) if self.layout.run_axis == -1 else slice(tiles, None)
        records = jax.tree.map(lambda a: f"{a.dtype}{a.shape[own][1:]}", state.records)
        rest = jax.tree.map(lambda a: f"{a.dtype}{a.shape[own]}", state._replace(records={}))
        return str(
            [(jax.tree_util.keystr(k), v) for k, v in jax.tree.leaves_with_path((rest, records))]
        )

    def revived(self, leaves: list[np.ndarray]) -> SolverState:
        """Saved leaves, with a row for each run, as a state that goes on."""
        like, treedef = jax.tree.flatten(self._code.state)
        # NumPy's files hold a bfloat16 as two bytes of no type.
        state = jax.tree.unflatten(
            treedef, [a.view(b.dtype) for a, b in zip(leaves, like, strict=True)]
        )
        return loop.reopened(state, self._records)

    def placed(self, rows: Any) -> Any:
        """An accelerator gets them once, and not with each call."""
        split = _sharding(self._devices, PartitionSpec("devices"))
        return jax.device_put(rows, split) if self.layout.accelerated else rows

    def _compile(self, skeleton: trees.Skeleton) -> _Executables:
        """Each program is compiled on another thread while the next one is traced."""
        layout, devices = self.layout, self._devices
        rows = None if layout.run_axis is None else blank_rows(skeleton.fill(self._numbers), layout)

        def lower(fn: Callable[..., Any], over_tiles: Any, state: Any = None, *request: Any) -> Any:
            program = _program(fn, over_tiles, skeleton, layout, devices)
            lowered = program.lower(self._numbers, rows, state, request)
            return lowered, lowered.out_info

        def compiled(lowered: Any) -> Any:
            return capacity.thread_pool(4, "compilation").submit(
                _compile, lowered, layout.compiler_options
            )

        init, state = lower(_init, lax.map if layout.lanes else _together)  # a kernel has no vmap
        advice = "use fewer unknowns, or record less"
        capacity.require(2 * capacity.nbytes(state) // len(devices), "the runs", advice, devices[0])
        pending = {"init": compiled(init)}
        # Tiles take their steps one after another, so that each stays in cache and ends by itself.
        advance, (_, summary) = lower(loop.advance, _in_place, state, self._request())
        pending["advance"] = compiled(advance)
        finalize, fields = lower(loop.finalize, _together, state)
        if jax.tree.leaves(fields):
            pending["finalize"] = compiled(finalize)
        if summary is not None:
            key = summary.shape, summary.dtype, trees.epsilon(state.iterate.x), devices
            pending["judge"] = _compiled.get(key, lambda: compiled(_lower_judge(*key)))
        elif state.snapshot is not None:
            pending["measure"] = compiled(lower(measure, lax.map, state)[0])
        result_bytes = capacity.nbytes((fields, state.records)) // layout.size
        return _Executables(
            state, result_bytes, **{name: future.result() for name, future in pending.items()}
        )

    def _request(self, limit: int = 0, span: int = 0, measuring: bool = False) -> Request:
        mode = None if self._measures_apart else np.bool_(measuring)
        return Request(np.int32(limit), np.int32(span), mode)

    def init(self, rows: Any = None) -> SolverState:
        return self._code.init(self._numbers, rows, None, ())

    def advance(self, rows: Any, state: SolverState, limit: int) -> tuple[SolverState, bool]:
        """One call towards step `limit`. Also tells whether any run is still short of it."""
        code, began = self._code, time.perf_counter()
        before, going = _positions(state, limit)
        span = _FIRST_SPAN
        if code.seconds_a_step is not None:
            tiles = max(1, int(going.any(axis=-1).sum()) // self.layout.devices)
            span = int(np.clip(SECONDS_A_CALL / code.seconds_a_step / tiles, 1, 2**30))
        span += -span % self.layout.stride
        numbers, stop = self._numbers, limit
        if self.feed is not None and going.any():
            step = min(int(before[going].min()), max(limit - 1, 0))
            numbers, length = self.feed.for_step(step), self.feed.length
            stop, began = min(limit, step - step % length + length), time.perf_counter()
        state = code.advance(numbers, rows, state, (self._request(stop, span),))[0]
        after, going = _positions(state, limit)
        if steps := int((after - before).max(axis=-1).sum(dtype=np.int64)):
            code.seconds_a_step = (time.perf_counter() - began) / steps * self.layout.devices
        return state, bool(going.any())

    def regroup(
        self, states: Sequence[SolverState], places: Sequence[np.ndarray]
    ) -> Iterator[SolverState]:
        """A state for each array of `places`, which number the runs of all `states` in turn."""
        layout = self.layout
        if not layout.accelerated or len(states) * self.state_bytes < _BYTES_TO_FETCH:
            by_run = (jax.tree.map(layout.by_run, state) for state in jax.device_get(states))
            joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *by_run)
            for own in places:
                yield jax.tree.map(lambda leaf, own=own: layout.tiled(leaf[own]), joined)
            return
        split = _sharding(self._devices, PartitionSpec("devices"))
        for own in places:
            sources, within = np.divmod(own.astype(np.int32), layout.size)
            state = states[int(sources[0])]
            for source in np.unique(sources).tolist():
                state = _merge(layout, state, states[source], within, sources == source)
            yield jax.device_put(state, split)

    def solution(self, rows: Any, state: SolverState, wanted: Any = True) -> Solution:
        """The results of the `wanted` runs, which must have ended. The state can still go on."""
        finalize = self._code.finalize
        fields = finalize(self._numbers, rows, state, ()) if finalize else {}
        return as_solution(state, fields, self._measure(rows, state, wanted))

    def _measure(self, rows: Any, state: SolverState, wanted: Any) -> rate.Measured:
        if self._code.measure is not None:
            return self._code.measure(self._numbers, rows, state, ())
        blank = np.full(state.last.shape, np.nan, state.last.dtype)
        found = rate.Measured(blank, np.asarray(state.iterate.steps), blank)
        wanted = wanted & (np.asarray(state.verdict.status) != Status.NON_FINITE)
        for rewound in (False, True):
            if state.snapshot is None or not wanted.any():
                break
            if rewound:
                packed = on_host_if_cpu(state.snapshot.packed, self.device)
                state = state._replace(iterate=unpack(self.layout, packed, state.iterate))
            start = state.with_status(np.where(wanted, RUNNING, 0).astype(np.int32))
            request = self._request(loop.NEVER, WINDOW, measuring=True)
            summary = self._code.advance(self._numbers, rows, start, (request,))[1]
            factor, step_norm, is_final = self._code.judge(summary, np.bool_(rewound))
            new = rate.Measured(factor, state.iterate.steps, step_norm)
            found = jax.tree.map(functools.partial(np.where, wanted), new, found)
            wanted = wanted & ~np.asarray(is_final)
        return found


def _with_window(run: Run, window: Any) -> Run:
    """All runs of a table share one window of batches: this one, or else that of the first."""
    problem: Any = run.problem
    if window is None:
        columns, assemble = unzip(problem.batches.stacked)
        window = assemble([column[0] for column in columns])
    return run._replace(problem=problem.with_window(window))


def on_host_if_cpu(tree: Any, device: Any) -> Any:
    """NumPy can rearrange a CPU's arrays with no copy to make first and nothing to compile."""
    return jax.tree.map(np.asarray, tree) if device.platform == "cpu" else tree


@functools.partial(jax.jit, static_argnums=0)
def _merge(layout: Layout, state: Any, source: Any, places: Array, taken: Array) -> Any:
    """The state, but where `taken` with the runs that have these `places` in the source."""

    def merge(old: Array, new: Array) -> Array:
        old, new = layout.by_run(old), layout.by_run(new)[places]
        return layout.tiled(jnp.where(taken.reshape(-1, *[1] * (old.ndim - 1)), new, old))

    return jax.tree.map(merge, state, source)


def _positions(state: SolverState, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Each run's step, and whether it has further to go."""
    fetched = jax.device_get((state.iterate.steps, state.verdict.status))  # in one round trip
    steps, status = (np.array(a, ndmin=1) for a in fetched)
    return steps, loop.goes_on(status, steps, limit)


def _init(batch: Batch, _: None) -> SolverState:
    return loop.init(batch)


def _sharding(devices: Sequence[Any], spec: PartitionSpec) -> Any:
    if len(devices) == 1:
        return make_single_device_sharding(devices[0])
    return NamedSharding(Mesh(np.array(devices), ("devices",)), spec)


def _placed(numbers: list[Any], sharding: Any) -> list[Any]:
    """The arrays on the devices, where they stay for all calls."""

    def is_placed(number: Any) -> bool:
        return number.sharding == sharding if isinstance(number, Array) else np.ndim(number) == 0

    moved = iter(jax.device_put([n for n in numbers if not is_placed(n)], sharding))
    return [number if is_placed(number) else next(moved) for number in numbers]


def prepared(run: Run) -> Run:
    """With a single problem factored once. Compilation drops the factors if nothing uses them."""
    plain = isinstance(run.method, TracedMethod)  # its step was traced on the problem as it is
    return run if plain else run._replace(problem=run.problem.factored())


def _together(fn: Callable[[Any], Any], tiles: Any) -> Any:
    return jax.vmap(fn)(tiles)


def _in_place(fn: Callable[[Any], Any], tiles: tuple[Any, SolverState]) -> Any:
    """`lax.map` for `advance`, which writes each tile's state back to where it came from."""
    rows, state = tiles

    def advance_tile(states: SolverState, index: Array) -> tuple[SolverState, Any]:
        take = functools.partial(lax.dynamic_index_in_dim, index=index, keepdims=False)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        after, summary = fn(jax.tree.map(take, (rows, states)))
        return jax.tree.map(put, states, after), summary

    return lax.scan(advance_tile, state, jnp.arange(len(rows[0]), dtype=jnp.uint32))


def _program(
    fn: Callable[..., Any],
    over_tiles: Callable[..., Any],
    skeleton: trees.Skeleton,
    layout: Layout,
    devices: Sequence[Any],
) -> Any:
    """`fn(batch, state, *request)` for each tile. Tiles are sharded, and all else is copied."""

    def on_device(numbers: list[Any], rows: Any, state: Any, request: Any) -> Any:
        run = skeleton.fill(numbers)
        if layout.run_axis is None:
            return fn(Batch(prepared(run), layout), state, *request)

        def on_tile(tile: tuple[Any, Any]) -> Any:
            return fn(Batch(run, layout, tile[0]), tile[1], *request)

        is_one_tile = len(layout.shape) == 1
        return on_tile((rows, state)) if is_one_tile else over_tiles(on_tile, (rows, state))

    on_device.__name__ = fn.__name__
    copied, split = PartitionSpec(), PartitionSpec("devices")
    program, specs = on_device, (copied, split, split, copied)
    if len(devices) > 1:
        mesh = _sharding(devices, copied).mesh
        program = jax.shard_map(
            program, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False
        )
    # A state's memory is reused, unless the loop also measures, which must leave it as it is.
    # A GPU kernel does not write to its inputs either.
    donated = (2,) if over_tiles is _in_place and layout.measures_apart and not layout.lanes else ()
    shardings = tuple(_sharding(devices, spec) for spec in specs)
    return jax.jit(
        program, in_shardings=shardings, out_shardings=shardings[1], donate_argnums=donated
    )


def _lower_judge(shape: tuple[int, ...], dtype: Any, eps: float, devices: Sequence[Any]) -> Any:
    def judge(summary: Array, rewound: Array) -> tuple[Array, Array, Array]:
        return rate.judge(jnp.moveaxis(summary, max(0, summary.ndim - 2), 0), rewound, eps)

    shardings = _sharding(devices, PartitionSpec("devices")), _sharding(devices, PartitionSpec())
    program = jax.jit(judge, in_shardings=shardings)
    return program.lower(jax.ShapeDtypeStruct(shape, dtype), np.False_)


def _compile(lowered: Any, options: tuple[tuple[str, Any], ...]) -> Any:
    try:
        return lowered.compile(dict(options))
    except jax.errors.JaxRuntimeError as error:
        # The options only tune for speed, and XLA retires them without notice.
        if "compile option" not in str(error):
            raise
        return lowered.compile()


def as_solution(state: SolverState, fields: dict[str, Any], measured: rate.Measured) -> Solution:
    """Fields that a sweep did not ask for are None."""
    verdict, history = state.verdict, state.records
    if history and "due" in fields:
        history = {"step": fields["due"], **history}
    names = ("x", "function_evaluations", "gradient_evaluations", "cause", "aux", "state")
    optional: dict[str, Any] = {name: fields.get(name) for name in names}
    early = measured.late_step_norm if state.snapshot is None else state.snapshot.early_step_norm
    return Solution(
        value=verdict.latest.value,
        grad_norm=verdict.latest.grad_norm,
        steps=state.iterate.steps,
        status=verdict.status,
        **measured._asdict(),
        early_step_norm=early,
        initial_grad_norm=verdict.first.grad_norm,
        metrics=fields.get("metrics", {}),
        history=history,
        **optional,
    )


def measure(batch: Batch, state: SolverState) -> rate.Measured:
    return batch.apart(rate.measure, state.iterate, state.verdict, state.snapshot)
