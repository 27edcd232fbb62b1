import dataclasses
import math

import numpy as np
import plain_rules as plain
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import unswayed as us

RULE = us.GuardedScreening()


@pytest.mark.parametrize("offset", [0, 0.3, 100])
@pytest.mark.parametrize("clients", [3, 10, 50])
def test_alike_clients_pass_untouched(offset, clients):
    state = None
    for _ in range(30):
        x = torch.randn(clients, 2000) + offset
        result = RULE(x, state)
        state = result.state
        assert result.kept.all() and not result.clipped.any()
        torch.testing.assert_close(result.value, x.mean(0), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_round_matches_a_plain_float64_version(seed):
    torch.manual_seed(seed)
    x = torch.randn(12, 900) * torch.tensor([1] * 7 + [2, 3, 1, 1, 40])[:, None]
    x[10] = x[9]
    center, trail = 0.5 * torch.randn(900), x[0] + torch.randn(900)
    result = RULE(x, us.State(5, center, {"radius": 50.0, "reach": 0.0}, trail))
    wide = [vector.double().numpy() for vector in (x, center, trail)]
    expected = plain.guarded(*wide[:2], result.state.memory["radius"], wide[2])
    np.testing.assert_allclose(result.value, expected, atol=1e-5)
    assert "leading" in result.reasons[0] and "a longer pull" in result.reasons[8]
    assert result.reasons[11] == "far from the majority"
    torch.testing.assert_close(result.state.trail, 0.98 * trail + 0.02 * result.value)


def test_liars_who_keep_pulling_one_way_are_reined_in():
    """They are no further out than anyone. The mean would drift by 3 / 20 of their pull."""
    state, way, drifts = None, torch.randn(10_000), []
    for _ in range(100):
        x = torch.randn(20, 10_000)
        x[:3] = way
        result = RULE(x, state)
        unreined = RULE(x, state and dataclasses.replace(state, trail=None))
        state = result.state
        drifts.append([each.value @ way / (way @ way) for each in (result, unreined)])
    drift, without = np.mean(drifts[20:], axis=0)
    assert drift < without / 2 and without == pytest.approx(3 / 20, abs=0.01)
    assert set(result.reasons) == {0, 1, 2}


@given(
    seed=st.integers(0, 9999), liars=st.integers(1, 9), size=st.floats(0.1, 4), fan=st.floats(0, 2)
)
def test_liars_together_pull_at_most_root_f_radii(seed, liars, size, fan):
    """The liars get coordinates of their own, where the result is their pull alone."""
    torch.manual_seed(seed)
    x = torch.zeros(20, 60, dtype=torch.float64)
    x[liars:, :50] = torch.randn(20 - liars, 50)
    x[:liars, 50:] = size * (torch.randn(10) + fan * torch.randn(liars, 10))
    result = RULE(x, us.State(1, torch.zeros(60), {"radius": 99.0}))
    limit = math.sqrt(liars) * result.state.memory["radius"] / result.kept.sum()
    assert result.value[50:].norm() <= limit * (1 + 1e-6)


def test_two_updates_give_their_mean_however_they_grow():
    state = None
    for round in range(20):
        x = torch.randn(2, 500, dtype=torch.float64) * 1.5**round
        result = RULE(x, state)
        state = result.state
        torch.testing.assert_close(result.value, x.mean(0))


def test_a_client_that_drifts_away_is_clipped_and_one_that_jumps_is_dropped():
    state = None
    for round in range(40):
        x = torch.randn(10, 500)
        x[0] *= 1.2**round
        result = RULE(x, state)
        state = result.state
        assert result.kept.all()
    assert result.clipped[0]
    x[1] *= 1e5
    assert RULE(x, state).kept.tolist() == [True, False] + [True] * 8


@pytest.mark.parametrize("start", [0.0, 1e-9, 1e9])
def test_a_radius_from_a_round_of_another_scale_does_not_stop_training(start):
    state, target = RULE(start * torch.randn(10, 200)).state, torch.randn(200)
    for _ in range(60):
        result = RULE(target + 0.1 * torch.randn(10, 200), state)
        state = result.state
    assert (result.value - target).norm() < 0.05 * target.norm()
