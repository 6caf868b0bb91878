import gc
import os
from pathlib import Path

import jax
import matplotlib
import pytest

jax.config.update("jax_enable_x64", True)
matplotlib.use("agg")


def promote(dtypes="strict", ranks="raise"):
    """Globally, since the threads of a sweep do not see a context manager."""
    jax.config.update("jax_numpy_dtype_promotion", dtypes)
    jax.config.update("jax_numpy_rank_promotion", ranks)


promote()


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=5, help="how many each property test tries")


@pytest.fixture(autouse=True)
def strict_promotion(request):
    if marker := request.node.get_closest_marker("promotes"):
        promote("standard", "allow" if marker.kwargs.get("ranks") else "raise")
    yield
    promote()


@pytest.fixture(autouse=True, scope="session")
def private_cache_folder(tmp_path_factory):
    """The commands keep compiled code there."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def bounded_code():
    """The tests' own `jit` keeps code mapped, and at Linux's limit of 65,530 XLA crashes."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture(scope="session")
def data_folder():
    if "JAXGD_DATA" not in os.environ:
        pytest.skip("JAXGD_DATA does not name the folder of reference data")
    return Path(os.environ["JAXGD_DATA"])


@pytest.fixture
def compilations():
    """The names of the functions compiled since the list was last cleared."""
    names = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
