"""A method of your own: its phase diagram on the digits, and a test of its rate."""

from typing import Any

import jax
import numpy as np
import optax
from _digits import TRAIN
from _figures import plt, save

import jaxgd


class QuasiHyperbolic(jaxgd.Method):
    """Steps along a blend of the gradient and its running mean."""

    step_size: float
    momentum: float = 0.9
    blend: float = 0.7

    def init(self, x: Any, oracle: jaxgd.Oracle) -> Any:
        return optax.tree.zeros_like(x)

    def step(self, x: Any, mean: Any, oracle: jaxgd.Oracle) -> jaxgd.Step:
        def mix(weight: float, old: Any) -> Any:
            return jax.tree.map(lambda m, g: weight * m + (1 - weight) * g, old, oracle.grad)

        mean = mix(self.momentum, mean)
        return jaxgd.Step(optax.tree.scale(-self.step_size, mix(self.blend, mean)), mean)


def test_rate() -> None:
    """With a blend of 1 it is heavy ball, which contracts by √β wherever it oscillates."""
    run = jaxgd.solve(jaxgd.conditioned_quadratic(10), QuasiHyperbolic(4, 0.81, blend=1), tol=1e-8)
    jaxgd.assert_contraction(run, expected=0.9)


test_rate()

# Ridge regression that tells the zeros from the other digits.
images, is_zero = TRAIN[0][:300], TRAIN[1][:300] == 0
grid = {"l2": np.geomspace(0.01, 10, 16), "step_size": np.linspace(0.005, 0.65, 100)}
runs = jaxgd.sweep(
    lambda l2: jaxgd.least_squares(images, is_zero, l2=l2),
    QuasiHyperbolic,
    grid,
    tol=1e-6,
    max_steps=2000,
)
report = jaxgd.assert_contraction(runs)
print(report)
jaxgd.plot.phase_diagram(runs)
plt.title("The predictions are derived from the method's own step")
save("own_method")
