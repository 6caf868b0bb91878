"""Builds the API reference from the docstrings of all that jaxgd exports, into the folder named."""

import inspect
import sys
from pathlib import Path

import pdoc

import jaxgd

# Constructors such as `gd` are classes under another name, which pdoc would take for variables.
for module in (jaxgd, *filter(inspect.ismodule, (getattr(jaxgd, name) for name in jaxgd.__all__))):
    for name in getattr(module, "__all__", dir(module)):
        member = getattr(module, name)
        if inspect.isclass(member) and member.__module__.startswith("jaxgd.") and name.islower():
            member.__name__ = member.__qualname__ = name

pdoc.render.configure(docformat="google", show_source=False)
pdoc.pdoc("jaxgd", output_directory=Path(sys.argv[1]))
