"""The stages of a batch, compiled for its devices. The tiles are sharded and all else is copied."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxgd import trees
from jaxgd.sweeps.builders import Runs
from jaxgd.sweeps.plan import Plan
from jaxgd.sweeps.threads import in_parallel
from jaxgd.sweeps.tiles import Call, Stage, Work, run_tiles

_COPIED, _SHARED_OUT = PartitionSpec(), PartitionSpec("devices")


def _sharding(devices: Sequence[Any], spec: PartitionSpec) -> Any:
    if len(devices) == 1:
        return make_single_device_sharding(devices[0])
    return NamedSharding(Mesh(np.array(devices), ("devices",)), spec)


@functools.cache
def _jitted(devices: tuple[Any, ...]) -> Any:
    copied, shared_out = _sharding(devices, _COPIED), _sharding(devices, _SHARED_OUT)

    def tiles(
        numbers: list[Any],
        call: Call,
        pool: Any,
        stage: Stage,
        skeleton: trees.Skeleton,
        plan: Plan,
    ) -> Any:
        def on_one(numbers: list[Any], call: Call, pool: Any) -> Any:
            return run_tiles(stage, skeleton.fill(numbers), plan, call, pool)

        if len(devices) == 1:
            return on_one(numbers, call, pool)
        # Devices never talk to each other, so each leaves its loops when its own runs end.
        specs: Any = (_COPIED, _SHARED_OUT, _SHARED_OUT)
        return jax.shard_map(
            on_one, mesh=copied.mesh, in_specs=specs, out_specs=_SHARED_OUT, check_vma=False
        )(numbers, call, pool)

    return functools.cache(
        lambda options: jax.jit(
            tiles,
            in_shardings=(copied, shared_out, shared_out),
            out_shardings=shared_out,
            static_argnums=(3, 4, 5),
            compiler_options=dict(options),
        )
    )


class Programs:
    """Stages that run one after another, each of the later ones on the pool of the first."""

    def __init__(
        self, stages: Sequence[Stage], work: Work, plan: Plan, devices: Sequence[Any]
    ) -> None:
        self.plan, self.devices = plan, tuple(devices[: plan.devices])
        numbers, self._skeleton = trees.split(work)
        copied = _sharding(self.devices, _COPIED)
        self._numbers = [
            n if _is_in_place(n, copied) else jax.device_put(n, copied) for n in numbers
        ]
        try:
            compiled = self._compile(stages, plan.compiler_options)
        except jax.errors.JaxRuntimeError as error:
            # The options only tune for speed, and XLA retires them without notice.
            if "compile option" not in str(error):
                raise
            compiled = self._compile(stages, ())
        self.compiled: dict[Stage, Any] = dict(zip(stages, compiled, strict=True))

    def _compile(self, stages: Sequence[Stage], options: tuple[Any, ...]) -> list[Any]:
        def lower(stage: Stage, pool: Any) -> Any:
            static = stage, self._skeleton, self.plan
            return _jitted(self.devices)(options).lower(self._numbers, self._blank(), pool, *static)

        first = lower(stages[0], None)
        lowered = [first, *(lower(stage, first.out_info) for stage in stages[1:])]
        self.result_shapes = lowered[-1].out_info
        return in_parallel(lambda stage: stage.compile(), lowered)

    def _blank(self) -> Call:
        tiles, width = self.plan.devices * self.plan.tiles_per_call, self.plan.width
        shapes = (tiles, 2, width), (tiles, width), self.plan.devices, self.plan.devices
        return Call(*(np.zeros(shape, np.int32) for shape in shapes))

    def run(
        self,
        stage: Stage,
        runs: Sequence[Runs],
        slots: Sequence[np.ndarray] = (),
        pool: Any = None,
        limit: int = 0,
    ) -> Any:
        """`runs` and `slots` each have an entry per device."""
        call, width = self._blank(), self.plan.width
        call.limit[:] = limit
        for device, own in enumerate(runs):
            count = call.count[device] = -(-own.cells.size // width)
            tiles = slice(first := device * self.plan.tiles_per_call, first + count)
            call.rows[tiles, 0], call.rows[tiles, 1] = (_in_tiles(rows, width) for rows in own[1:])
            if slots:
                call.slots[tiles] = _in_tiles(slots[device], width)
        return self.compiled[stage](self._numbers, call, pool)

    def fetch(self, results: Any, counts: Sequence[int]) -> list[Any]:
        """For each device, the results of its first so many runs, on the host."""
        results = jax.device_get(results)

        def part(device: int, leaf: np.ndarray) -> np.ndarray:
            runs = self.plan.tiles_per_call * self.plan.width
            return leaf.reshape(self.plan.devices, runs, *leaf.shape[2:])[device, : counts[device]]

        return [jax.tree.map(functools.partial(part, d), results) for d in range(len(counts))]


def _is_in_place(number: Any, sharding: Any) -> bool:
    return number.sharding == sharding if isinstance(number, Array) else np.ndim(number) == 0


def _in_tiles(values: np.ndarray, width: int) -> np.ndarray:
    """The last tile is filled up with copies of its last run."""
    if spare := -len(values) % width:
        values = np.concatenate([values, values[-1:].repeat(spare)])
    return values.reshape(-1, width)
