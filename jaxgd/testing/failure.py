"""How an assertion fails: as chex's own do, on the host and under `chex.chexify`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import chex
import jax.numpy as jnp
from jax.experimental import checkify

from jaxgd import checks

T = TypeVar("T")

CELLS_SHOWN = 5
"""How many of its failures a message names."""


class Finding(NamedTuple):
    """One way to fail. The sentence is a format string, filled in from `numbers`."""

    failed: Any
    sentence: str
    numbers: dict[str, Any] | None = None


def nothing_checked(failed: Any, reason: str) -> Finding:
    return Finding(failed, f"nothing could be checked: {reason}")


def _asserts_are_disabled() -> bool:
    """chex has no public getter, but then even this passes."""
    try:
        chex.assert_equal(True, False)
    except AssertionError:
        return False
    return True


def escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _text(finding: Finding) -> str:
    return escaped(finding.sentence) if finding.numbers is None else finding.sentence


def assertion(
    when_disabled: T,
) -> Callable[[Callable[..., tuple[T, Sequence[Finding]]]], Callable[..., T]]:
    """Make a chex assertion of a function that returns a result and its findings.

    It takes chex's keywords, heeds `chex.disable_asserts`, and needs `chex.chexify` if traced.
    """

    def decorate(fn: Callable[..., tuple[T, Sequence[Finding]]]) -> Callable[..., T]:
        @functools.wraps(fn)
        def checked(
            *args: Any,
            custom_message: str | None = None,
            custom_message_format_vars: Sequence[Any] = (),
            include_default_message: bool = True,
            exception_type: type[Exception] = AssertionError,
            **kwargs: Any,
        ) -> T:
            if _asserts_are_disabled():
                return when_disabled
            result, findings = fn(*args, **kwargs)
            values, note = list(custom_message_format_vars), custom_message or ""
            note = note if values else escaped(note)
            for finding in findings:
                if checks.is_traced(finding.failed):
                    _check_traced(fn.__name__, finding, note, values)
                elif finding.failed:
                    opening = f"Assertion {fn.__name__} failed: " * include_default_message
                    text = f"[Chex] {opening}{_text(finding)}" + f" [{note}]" * bool(note)
                    raise exception_type(text.format(*values, **finding.numbers or {}))
            return result

        return checked

    return decorate


def _check_traced(name: str, finding: Finding, note: str, values: list[Any]) -> None:
    # This never fails, but outside `chexify` it raises chex's own error, which says what to do.
    chex.assert_tree_all_finite(jnp.where(finding.failed, 1.0, 0.0))
    if not checks.is_traced(values):
        note, values = escaped(note.format(*values)), []
    # `chexify` knows its own failures by this opening.
    text = f"[Chex] chexify assertion '{name}' failed: {_text(finding)}."
    numbers: dict[str, Any] = {
        key: jnp.asarray(value) for key, value in (finding.numbers or {}).items()
    }
    text += f" Custom message: {note}." * bool(note)
    checkify.check(~finding.failed, text, *map(jnp.asarray, values), **numbers)
