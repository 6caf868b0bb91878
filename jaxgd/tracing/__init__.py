"""Compiled code that always follows today's data, and is freed when it is no longer used.

`jax.jit` finds compiled code by a function's identity. That goes wrong twice: a function whose
global was rebound gets the old code, and every fresh lambda compiles again. Here a user's function
is known by what it traces to instead, and the data that it reads is passed as arguments.
"""

from jaxgd.tracing.cache import Cache, holds_user_code, jit, jit_is_disabled
from jaxgd.tracing.closures import open_closures
from jaxgd.tracing.jaxprs import Traced, digest, trace, trace_to_differentiate

__all__ = [
    "Cache",
    "Traced",
    "digest",
    "holds_user_code",
    "jit",
    "jit_is_disabled",
    "open_closures",
    "trace",
    "trace_to_differentiate",
]
