"""What the examples share: float64, and a place for their figures."""

import os
import sys
from pathlib import Path

import jax
from matplotlib import pyplot as plt

jax.config.update("jax_enable_x64", True)
plt.style.use("tableau-colorblind10")
plt.rcParams["figure.constrained_layout.use"] = True


def save(name: str) -> None:
    path = Path("results", f"{name}.png")
    path.parent.mkdir(exist_ok=True)
    plt.savefig(path, dpi=130)
    plt.close()
    print(f"Wrote {path}")


def data_file(name: str) -> Path:
    if "JAXGD_DATA" not in os.environ:
        sys.exit(f"Set JAXGD_DATA to a folder that holds {name}")
    return Path(os.environ["JAXGD_DATA"], name)
