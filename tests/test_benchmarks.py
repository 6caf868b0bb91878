import pytest

from benchmarks import gpu, workloads
from benchmarks.contenders import BY_HAND, CONTENDERS, check_agreement


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sweep", "peers"),
    [
        (workloads.kappa_map(3, 12, 4, momentum=0.9), ["optax", "optimistix", "jaxopt"]),
        (workloads.least_squares(50, 3, 12), ["optax", BY_HAND]),
    ],
)
def test_the_peers_give_the_same_answers(sweep, peers):
    ours = CONTENDERS["jaxgd"](sweep)()
    for name in peers:
        check_agreement(ours, CONTENDERS[name](sweep)())
    with pytest.raises(AssertionError, match="another step"):
        check_agreement(ours, ours._replace(steps=ours.steps + 1))


@pytest.mark.slow
@pytest.mark.promotes("optax")
def test_the_gpus_peer_gives_the_same_answers():
    ours, peer = (gpu.own_function(side, gpu.softplus, 3, 12, side=4)() for side in (True, False))
    assert gpu.share_alike(ours, peer, 1e-8) == 1
    late = ours._replace(steps=ours.steps + 1)
    assert gpu.share_alike(late, peer, 1e-8) == 1 - peer.converged.mean() < 1
