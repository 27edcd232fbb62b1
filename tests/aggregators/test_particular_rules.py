import numpy as np
import plain_rules as plain
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import unswayed as us
from unswayed.aggregators import vectors
from unswayed.aggregators.kernels import inner_products, squared_distances, weighted_sum
from unswayed.aggregators.sorting import sort_columns


def test_screening_keeps_a_ball_of_half_the_clients():
    def kept(sizes):
        return us.Screening(1.0)(
            torch.tensor([[10.0 * g] for g, n in enumerate(sizes) for _ in range(n)])
        ).kept

    assert kept([4, 6]).tolist() == [False] * 4 + [True] * 6
    assert kept([5, 5]).all()


def test_screening_says_which_radius_would_have_passed():
    with pytest.warns(us.NobodyKeptWarning, match="first would pass at 3 "):
        result = us.Screening(1.0)(torch.tensor([[0.0], [3], [10]]))
    assert not result.kept.any() and result.value == 0


@given(seed=st.integers(0, 9999), liars=st.integers(1, 9), reach=st.floats(0, 2.2))
def test_screening_stays_within_two_tau_delta(seed, liars, reach):
    torch.manual_seed(seed)
    honest = torch.randn(20 - liars, 3, dtype=torch.float64) ** 3
    tau, mean = torch.pdist(honest).max().item() * 1.000001, honest.mean(0)
    direction = torch.nn.functional.normalize(torch.randn(3, dtype=torch.float64), dim=0)
    result = us.Screening(tau)(
        torch.cat([honest, (mean + reach * tau * direction).expand(liars, 3)])
    )
    assert result.kept[: len(honest)].all()
    assert (result.value - mean).norm() <= 2 * tau * liars / 20


def test_centered_clipping_starts_from_the_last_aggregate():
    rule, first, second = us.CenteredClipping(2.0), torch.randn(6, 9) + 1, torch.randn(6, 9) + 1
    result = rule(first)
    expected = plain.centered_clipping(second.numpy(), 2, result.value.numpy())
    result.value.mul_(0)  # What a caller does with the value must not reach the state.
    np.testing.assert_allclose(rule(second, state=result.state).value, expected, atol=1e-6)


def test_bucketing_averages_pairs_and_shuffles_each_round():
    rule, x = us.Bucketing(us.Krum(0)), torch.eye(12)
    results = [rule(x, state=us.State(round)) for round in range(4)]
    assert all(r.value.equal(r.kept / 2) and r.kept.sum() == 2 for r in results)
    assert len({tuple(r.kept.tolist()) for r in results}) > 1


def test_the_operators_weights_give_a_weighted_mean():
    x, weights = torch.randn(5, 400), [1, 1, 2, 1, 1.5]
    for rule in (us.Mean(), us.Screening(99), us.CenteredClipping(99)):
        np.testing.assert_allclose(
            rule(x, weights=weights).value, np.average(x, 0, weights), atol=1e-6
        )
    for bad in ([1, 1, 1, 1, 0], [1, 1, 1, 1, -6], [1, 1, 1, 1, np.nan], [1]):
        with pytest.raises(us.UnswayedError, match="5 positive numbers"):
            us.Mean()(x, weights=bad)
    with pytest.raises(us.UnswayedError, match="takes no weights"):
        us.Median()(x, weights=weights)


def test_combinatorial_rules_refuse_what_cannot_finish():
    with pytest.raises(us.UnswayedError, match="subsets"):
        us.MDA(30)(torch.zeros(100, 2))


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 16, 20, 33, 64, 70, 450])
@pytest.mark.parametrize("values", [3000, 100_000, 600_000])
def test_kernels_match_numpy(rows, values):
    x, (last, other) = torch.randn(rows + 2, values // rows + 1).split([rows, 2])
    np.testing.assert_array_equal(sort_columns(x), np.sort(x, 0))
    wide = torch.vstack([x, last, other]).double().numpy()
    np.testing.assert_allclose(inner_products(x, last, other), wide[:-1] @ wide.T, atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_very_long_rows_give_the_mean_of_those_kept(dtype):
    x = torch.randn(4, 4_200_001, dtype=dtype)
    x[1] *= 1e30
    result = us.GuardedScreening()(x)
    torch.testing.assert_close(result.value, x[[0, 2, 3]].mean(0))
    torch.testing.assert_close(result.state.trail, result.value / 50)
    assert result.state.center.equal(result.value)


@pytest.mark.parametrize("length", [10, 100_000])
@pytest.mark.parametrize("huge", [1e200, 1e306])
def test_clipping_holds_a_float64_row_whose_square_overflows(length, huge):
    x, state = torch.ones(4, length, dtype=torch.float64), None
    x[0] = huge
    for expected in (3 / 4, 15 / 16):
        result = us.CenteredClipping(1e4)(x, state)
        torch.testing.assert_close(result.value, torch.full_like(x[1], expected))
        assert result.clipped.tolist() == [True, False, False, False]
        state = result.state


def test_long_vectors_reuse_only_memory_that_nobody_holds_and_keep_none_afterwards():
    x, rule = torch.randn(4, 2_200_001), us.GuardedScreening()
    first = rule(x)
    held = first.value[5:].numpy()[5:], first.state.center.detach(), first.state.trail[:9]
    copies, state, addresses = [torch.as_tensor(v).clone() for v in held], first.state, set()
    del first
    for _ in range(6):
        state = rule(x.add_(1), state).state
        addresses |= {state.center.data_ptr(), state.trail.data_ptr()}
    assert all(torch.equal(torch.as_tensor(a), b) for a, b in zip(held, copies, strict=True))
    assert len(addresses) <= 5
    del held, state
    assert (x.shape[1], x.dtype) not in vectors._spares


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(7, 1_500_003), (40_000, 255), (3, 256 * 12_000)])
def test_sums_and_distances_of_strided_rows_match_numpy(shape, dtype):
    x = torch.randn(shape[0] + 1, shape[1] + 3, dtype=dtype)[:, 3:]
    rows, point, weights = x[1:], x[0], np.random.default_rng(0).normal(size=shape[0])
    wide = rows.double().numpy()
    np.testing.assert_allclose(weighted_sum(rows, weights), weights @ wide, atol=1e-6 * shape[0])
    expected = np.square(wide - point.numpy()).sum(1)
    np.testing.assert_allclose(squared_distances(rows, point), expected, rtol=1e-11)


def test_a_printed_result_names_who_was_dropped_and_why():
    shown = repr(us.Mean()(torch.tensor([[1.0], [torch.nan]])))
    assert "kept=tensor([ True, False])" in shown and "reasons={1: 'not finite'}" in shown
