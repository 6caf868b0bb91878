import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_holds_the_package_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "jaxgd", source / "jaxgd", ignore=shutil.ignore_patterns("__pycache__"))
    files = {p.relative_to(source).as_posix() for p in source.rglob("*") if p.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert files <= set(wheel.namelist())
        wheel.extractall(site)

    (tmp_path / "table.csv").write_text("x,y\n1,2\n2,3\n4,4\n")
    command = [sys.executable, "-m", "jaxgd", "diagnose", "table.csv", "--target", "y"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
