"""The manual, the examples in --help and the API reference hold what they say."""

import doctest
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io

import jaxgd
from jaxgd.cli.arguments import EXAMPLES, make_parser
from jaxgd.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
REFERENCE_TABLE = "california_housing.csv"


@pytest.fixture
def sample_files(tmp_path, monkeypatch):
    """A scratch folder with the files that the manual's commands name."""
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).normal([5, 40, 300], [1, 15, 50], size=(50, 3))
    np.savetxt("housing.csv", rows, delimiter=",", header="rooms,age,price", comments="")
    scipy.io.mmwrite("stiffness.mtx", 2 * np.eye(9) - np.eye(9, k=1) - np.eye(9, k=-1))
    if "JAXGD_DATA" in os.environ:
        Path(REFERENCE_TABLE).symlink_to(Path(os.environ["JAXGD_DATA"], REFERENCE_TABLE).resolve())


def with_marks(page):
    code = "".join(code for _, code in BLOCK.findall(page.read_text("utf-8")))
    promotes = re.search(r"flax|optax\.(adam|\w+_schedule)|simplex|l1_ball", code)
    return pytest.param(page, marks=[pytest.mark.promotes("flax or optax")] if promotes else [])


def run_command(words):
    """Commands that set up or test the project are only looked up, since CI itself is one."""
    if words[0] == "jaxgd":
        if REFERENCE_TABLE in words and not Path(REFERENCE_TABLE).exists():
            pytest.skip("JAXGD_DATA does not name the folder of reference data")
        assert main(words[1:]) == 0, words
    elif words[0] == "make":
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(map(with_marks, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, sample_files, capsys):
    names, printed = {"__name__": "__main__"}, None
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "text" and printed is not None:  # the output of the block above it
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(code, printed, flags), printed
        printed = None
        if language == "python":
            capsys.readouterr()
            exec(code, names)
            printed = capsys.readouterr().out or None
        elif language == "sh":
            capsys.readouterr()
            lines = [shlex.split(line, True) for line in code.replace("\\\n", " ").splitlines()]
            for words in filter(None, lines):
                run_command(words)
            if [words[:2] for words in lines] == [["jaxgd", "diagnose"]]:
                printed = capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    text = BLOCK.sub("", page.read_text("utf-8"))
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", re.sub("`.*?`", "", text)):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("line", [line for lines in EXAMPLES.values() for line in lines])
def test_the_examples_in_help_are_understood(line):
    assert make_parser().parse_args(line.split()[1:]).command == line.split()[1]


def test_every_page_is_in_the_navigation():
    listed = re.findall(r'"([\w-]+\.md)"', (ROOT / "zensical.toml").read_text("utf-8"))
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))


@pytest.mark.slow
def test_the_site_has_no_broken_link_and_describes_every_public_name(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "zensical.toml", tmp_path)
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    page, index = (
        (tmp_path / "build/site" / name).read_text("utf-8") for name in ("api.html", "search.json")
    )
    exported = [getattr(jaxgd, name) for name in jaxgd.__all__]
    for module in (jaxgd, *filter(inspect.ismodule, exported)):
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            assert getattr(module, name).__doc__, path
            assert f'id="{path}"' in page
            assert f"api.html#{path}" in index
