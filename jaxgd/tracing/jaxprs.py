"""A function as its jaxpr, which is compared by content, and its constants, which are leaves."""

import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxprs_in_params

from jaxgd import trees

_MOST_SCALAR_ARGUMENTS = 32
"""A function with more scalars than this has them compiled in, since each argument costs time."""
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_ADDRESS = re.compile(r' at 0x[0-9a-f]+(, file ".*?", line \d+)?')
_OPEN_RULE = "a derivative rule that closes over a tracer"
_JAX_FOLDER = str(Path(jax.__file__).parent)
_descriptions: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


class Code:
    """A jaxpr without its constants. Two are equal if they compute the same from them."""

    def __init__(self, jaxpr: Any, result: trees.Skeleton) -> None:
        self._jaxpr, self.result = jaxpr, result
        self.outputs = [variable.aval for variable in jaxpr.outvars]
        self._description = _describe(jaxpr, _is_liftable), result
        self._hash = hash(self._description)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self._description == other._description

    def __repr__(self) -> str:
        """The whole content, by which a checkpoint recognises it in another process."""
        return f"Code{self._description}"

    @functools.cached_property
    def has_open_rule(self) -> bool:
        """Whether a custom derivative needs a value of the trace, which has ended by now."""
        return _OPEN_RULE in repr(self)

    @functools.cached_property
    def jaxpr(self) -> Any:
        """The jaxpr whose inputs are the lifted literals, the constants and the arguments."""
        old, lifted = self._jaxpr, []

        def lift(equation: Any) -> Any:
            operands = list(equation.invars)
            for place, operand in enumerate(operands):
                if _is_liftable(equation, place):
                    operands[place] = Var(operand.aval)
                    lifted.append(operands[place])
            return equation.replace(invars=operands)

        equations = [lift(equation) for equation in old.eqns]
        inputs = [*lifted, *old.constvars, *old.invars]
        return old.replace(constvars=[], invars=inputs, eqns=equations)

    @functools.cached_property
    def function(self) -> Callable[..., list[Any]]:
        """Evaluates the jaxpr. It is jitted, so that JAX derives each transformation of it once."""
        jaxpr = self.jaxpr
        return jax.jit(lambda *inputs: jax.core.eval_jaxpr(jaxpr, (), *inputs))


@functools.lru_cache(64)
def _shared(code: Code) -> Code:
    """The first of all equal codes, whose `function` has been traced already."""
    return code


@jax.tree_util.register_pytree_node_class
class Traced:
    """A function that `trace` has fixed, for arguments of the shapes that it was shown."""

    def __init__(self, code: Code, constants: Sequence[Any]) -> None:
        self.code, self.constants = code, constants

    def tree_flatten(self) -> tuple[Sequence[Any], Code]:
        return self.constants, self.code

    @classmethod
    def tree_unflatten(cls, code: Code, constants: Sequence[Any]) -> "Traced":
        return cls(code, constants)

    @property
    def shapes(self) -> Any:
        """The shapes of the result, as `jax.eval_shape` gives them."""
        return self.code.result.fill(map(_shape, self.code.outputs))

    def __call__(self, *args: Any) -> Any:
        inputs = [*map(trees.Constant.unwrap, self.constants), *trees.split(args)[0]]
        wanted = (variable.aval.dtype for variable in self.code.jaxpr.invars)
        inputs = [trees.as_dtype(*pair) for pair in zip(inputs, wanted, strict=True)]
        return self.code.result.fill(self.code.function(*inputs))


def trace(fn: Callable[..., Any], *args: Any) -> Traced:
    """Run `fn` once on the shapes of the numbers in `args`; their other leaves are fixed."""
    numbers, skeleton = trees.split(args)
    results = []

    def on_numbers(*numbers: Any) -> list[Any]:  # JAX would cache the trace of `fn` itself
        outputs, result = trees.split(fn(*skeleton.fill(numbers)))
        results.append(result)
        return outputs

    with jax.disable_jit(False):
        closed = jax.make_jaxpr(on_numbers)(*numbers)
    jaxpr = closed.jaxpr
    jaxpr = jaxpr.replace(constvars=jaxpr.constvars)  # drops the data that newer jaxprs hold
    literals: list[Any] = [
        np.asarray(operand.val, operand.aval.dtype)[()]
        for equation in jaxpr.eqns
        for place, operand in enumerate(equation.invars)
        if _is_liftable(equation, place)
    ]
    if len(literals) > _MOST_SCALAR_ARGUMENTS:
        literals = [value if value.ndim else trees.Constant(value) for value in literals]
    constants = [c if isinstance(c, jax.Array) else np.asarray(c) for c in closed.consts]
    return Traced(_shared(Code(jaxpr, results[0])), [*literals, *constants])


def trace_to_differentiate(fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`trace`, or `fn` itself if its jaxpr has no derivative. That compiles at every call."""
    traced = trace(fn, *args)
    return jax.tree_util.Partial(fn) if traced.code.has_open_rule else traced


def _shape(kind: Any) -> jax.ShapeDtypeStruct:
    sharding = kind.sharding if any(kind.sharding.spec) else None
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _is_liftable(equation: Any, place: int) -> bool:
    """Arrays and floats are data. An exponent is code, since XLA turns x**2.0 into x·x."""
    if not isinstance(equation.invars[place], Literal):
        return False
    is_exponent = place == 1 and equation.primitive.name == "pow"
    kind = equation.invars[place].aval
    return bool(kind.shape) or (kind.dtype.kind in "fc" and not is_exponent)


def _describe(
    jaxpr: Any, is_lifted: Callable[[Any, int], bool] = lambda *_: False, rules: bool = True
) -> Hashable:
    """All that decides what a jaxpr computes, with its variables numbered in order."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {variable: number for number, variable in enumerate(inputs)}

    def name(atom: Any) -> Hashable:
        return (atom.aval, _content(atom.val)) if isinstance(atom, Literal) else numbers[atom]

    lines: list[Hashable] = [variable.aval for variable in inputs]
    for equation in jaxpr.eqns:
        operands = [
            atom.aval if is_lifted(equation, place) else name(atom)
            for place, atom in enumerate(equation.invars)
        ]
        if equation.primitive.name in _CUSTOM_DERIVATIVES:
            primal = _describe_closed(equation.params["call_jaxpr"], rules)
            details: Any = primal, rules and _describe_derivative(jaxpr, equation)
        else:
            details = [(key, _describe_parameter(v, rules)) for key, v in equation.params.items()]
        lines.append((equation.primitive.name, *operands, *details))
        for variable in equation.outvars:
            numbers[variable] = len(numbers)
    return (*lines, *map(name, jaxpr.outvars))


def _describe_closed(jaxpr: Any, rules: bool) -> Hashable:
    """The constants of an inner jaxpr cannot become arguments, so they count as code."""
    constants = map(_content, getattr(jaxpr, "consts", ()))
    return _describe(getattr(jaxpr, "jaxpr", jaxpr), rules=rules), *constants


def _describe_parameter(value: Any, rules: bool) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if not rules:
            return _describe_closed(value, rules)
        if value not in _descriptions:  # a jitted function gives the same jaxpr at every call
            _descriptions[value] = _describe_closed(value, rules)
        return _descriptions[value]
    if isinstance(value, tuple | list):
        return tuple(_describe_parameter(item, rules) for item in value)
    return _content(value) if isinstance(value, np.ndarray) else value


def apply_equation(jaxpr: Any, equation: Any, *operands: Any) -> list[Any]:
    """One equation of a jaxpr, as a function."""
    inputs, outputs = ([Var(v.aval) for v in side] for side in (equation.invars, equation.outvars))
    call = equation.replace(invars=inputs, outvars=outputs)
    alone = jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=[call])
    return jax.core.eval_jaxpr(alone, (), *operands)


def _describe_derivative(jaxpr: Any, equation: Any) -> Hashable:
    """Describe a custom derivative. Its rule is Python that has not run yet, so it is traced."""
    if _is_activation(equation):
        return None

    def primal(*values: Any) -> list[Any]:
        results = apply_equation(jaxpr, equation, *values)
        return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

    def backward(*values: Any) -> Any:
        results, pull_back = jax.vjp(primal, *values)
        return results, pull_back(results)

    try:
        traced = jax.make_jaxpr(backward)(*(variable.aval for variable in equation.invars))
    except Exception:  # a broken rule raises again if the run needs it, and is harmless if not
        return _OPEN_RULE
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        return _OPEN_RULE
    return _describe_closed(traced, rules=False)


def _is_activation(equation: Any) -> bool:
    """Whether this is one of `jax.nn`'s, such as `relu` or `softmax`, which networks call often."""
    rule, primal = equation.params.get("jvp_jaxpr_fun"), equation.params["call_jaxpr"].jaxpr
    own, other = (Path(f.debug_info.func_filename or "") for f in (primal, rule or primal))
    in_jax = all(path.is_relative_to(_JAX_FOLDER) for path in (own, other))
    return rule is not None and in_jax and own.parent.name in ("nn", "ops")


def _content(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer):
        return object()  # its value is unknown, so it is equal to nothing else
    return digest(array) if np.ndim(array) else np.asarray(trees.key_as_data(array)).tobytes()


def digest(tree: Any) -> str:
    """The SHA-256 of a pytree's structure, code and numbers. Another process gets the same."""
    numbers, skeleton = trees.split(tree)
    total = hashlib.sha256(_ADDRESS.sub("", repr(skeleton)).encode())
    for array in (np.asarray(trees.key_as_data(number)) for number in numbers):
        total.update(f"{array.dtype.name}{array.shape}".encode())
        total.update(array.ravel().view(np.uint8).data)
    return total.hexdigest()


def arrays_made(jaxpr: Any) -> list[Any]:
    """The type of every intermediate result, in its loops and calls too."""
    made = []
    for equation in jaxpr.eqns:
        inner = [kind for part in jaxprs_in_params(equation.params) for kind in arrays_made(part)]
        made += inner or [v.aval for v in equation.outvars if hasattr(v.aval, "dtype")]
    return made


def sources(
    jaxpr: Any, given: Sequence[frozenset[int]], except_through: str | None = None
) -> list[frozenset[int]]:
    """For each output, the union of `given` over the inputs that it is computed from.

    Loops and branches may add too many. `except_through` names a primitive that passes on nothing.
    """
    known = dict(zip(jaxpr.invars, given, strict=True))

    def read(variables: Iterable[Any]) -> list[frozenset[int]]:
        none: frozenset[int] = frozenset()
        return [none if isinstance(v, Literal) else known.get(v, none) for v in variables]

    for equation in jaxpr.eqns:
        incoming = read(equation.invars) if equation.primitive.name != except_through else []
        if equation.primitive.name == "jit":
            outgoing = sources(equation.params["jaxpr"].jaxpr, incoming, except_through)
        else:
            outgoing = [frozenset().union(*incoming)] * len(equation.outvars)
        known.update(zip(equation.outvars, outgoing, strict=True))
    return read(jaxpr.outvars)
