"""Tidies what the site's generator finds in the package, for the API reference."""

import importlib
import re
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)


class Reference(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Examples become code. Markdown would take ">>>" for a quotation."""
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """A class describes its fields and arguments itself. Python's own text for them goes."""
        for name, member in list(cls.members.items()):
            if name == "__init__" and not member.is_alias:
                member.docstring = None
            elif member.is_alias or name.startswith("_") or _is_field(member):
                cls.del_member(name)

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """A function such as `plot.rates` shares its module's name, and is the one to show."""
        packages = [pkg, *(m for m in pkg.members.values() if not m.is_alias and m.is_module)]
        shown = [
            (package, name, _defined(member, name))
            for package in packages
            for name, member in package.members.items()
            if name in getattr(importlib.import_module(package.path), "__all__", ())
        ]
        for package, name, target in shown:
            if target.parent is not package:
                package.members[name] = griffe.Alias(name, target, parent=package)


def _defined(member: Any, name: str) -> Any:
    target = member.final_target if member.is_alias else member
    return target.members.get(name, target) if target.is_module else target


def _is_field(member: Any) -> bool:
    return member.is_attribute and "property" not in member.labels
