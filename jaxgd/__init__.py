"""JAX optimizers, fast sweeps over their settings, and rates checked against eigenvalues."""

import lazy_loader

__version__ = "0.2.0"

# The public names are in __init__.pyi. They load on first use, so `jaxgd --help` needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
