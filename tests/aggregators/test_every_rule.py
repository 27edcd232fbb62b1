"""One table of rules drives every test here."""

import copy
import dataclasses

import numpy as np
import plain_rules as plain
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import unswayed as us
from unswayed.aggregators import RULES, WRAPPERS

N, F = 11, 2
TABLE = [
    (us.Mean(), lambda x: x.mean(0)),
    (us.GuardedScreening(), None),
    (us.Screening(12.0), lambda x: plain.screening(x, 12)),
    (us.CenteredClipping(6.0), lambda x: plain.centered_clipping(x, 6)),
    (us.Median(), lambda x: np.median(x, 0)),
    (us.TrimmedMean(F), lambda x: plain.trimmed_mean(x, F)),
    (us.MeaMed(F), lambda x: plain.around_median(x, N - F)),
    (us.GeometricMedian(), plain.geometric_median),
    (us.Krum(F), lambda x: x[plain.krum_order(x, F)[0]]),
    (us.MultiKrum(F), lambda x: x[plain.krum_order(x, F)[: N - F]].mean(0)),
    (us.Bulyan(F), lambda x: plain.bulyan(x, F)),
    (us.MDA(F), lambda x: plain.best_subset(x, F, lambda s: plain.distances(s).max())),
    (us.SMEA(F), lambda x: plain.best_subset(x, F, lambda s: np.linalg.norm(s - s.mean(0), 2))),
    (us.MoNNA(F, trusted=5), lambda x: plain.nearest_neighbor_mixing(x, F)[5]),
    (us.CAF(F), lambda x: plain.caf(x, F)),
    (
        us.NearestNeighborMixing(us.TrimmedMean(F), F),
        lambda x: plain.trimmed_mean(plain.nearest_neighbor_mixing(x, F), F),
    ),
    (
        us.AdaptiveRobustClipping(us.NearestNeighborMixing(us.Median(), F), F),
        lambda x: np.median(plain.nearest_neighbor_mixing(plain.adaptive_clipping(x, F), F), 0),
    ),
    (us.Bucketing(us.Median()), None),
]
ALL = [rule for rule, _ in TABLE]
ROBUST = ALL[1:]
SELF_TUNING = [rule for rule in ALL if not hasattr(rule, "radius")]


def each(rules):
    return pytest.mark.parametrize("rule", rules, ids=lambda rule: type(rule).__name__)


def uneven_rows(length=30):
    return torch.randn(N, length) * torch.linspace(0.5, 3, N)[torch.randperm(N), None] + 0.3


def test_the_table_holds_every_rule():
    assert {type(rule) for rule in ALL} == {*RULES.values(), *WRAPPERS.values()}


@pytest.mark.parametrize(
    ("rule", "reference"), [row for row in TABLE if row[1]], ids=lambda v: type(v).__name__
)
@pytest.mark.parametrize("seed", range(3))
def test_matches_a_plain_float64_version(rule, reference, seed):
    torch.manual_seed(seed)
    x = uneven_rows()
    np.testing.assert_allclose(rule(x).value, reference(x.double().numpy()), atol=2e-5)


@each(ALL)
def test_long_rows_take_the_fast_kernels_and_agree(rule):
    x, copies = uneven_rows(37), 1600  # Repeating columns scales every distance alike.
    scale = 1 / copies**0.5
    short, long = rule(x), rule(x.repeat(1, copies) * scale)
    torch.testing.assert_close(long.value / scale, short.value.repeat(copies), atol=1e-4, rtol=1e-4)
    assert long.kept.equal(short.kept)


@each(ALL)
@pytest.mark.parametrize("form", ["dicts", "a NaN row", "strided", "bfloat16"])
def test_large_updates_that_are_no_plain_matrix_agree_with_one(rule, form):
    x, states = uneven_rows(400_000).mul(0.01).bfloat16().float(), [None, None]
    parts = [row.split([3, 0, 120_000, 279_997]) for row in x]
    given = {
        "dicts": [{"a": a, "b": b, "c": c.view(300, 400), "d": d} for a, b, c, d in parts],
        "a NaN row": torch.cat([x, torch.full_like(x[:1], torch.nan)]),
        "strided": torch.cat([x, x], dim=1)[:, :400_000],
        "bfloat16": x.bfloat16(),
    }[form]
    plain_rule = one_liar_fewer(rule) if form == "a NaN row" else rule
    for _ in range(2):
        found, expected = rule(given, states[0]), plain_rule(x, states[1])
        states = [found.state, expected.state]
        parts = found.value.values() if form == "dicts" else [found.value]
        value = torch.cat([part.flatten().float() for part in parts])
        tolerance = 1e-2 if form == "bfloat16" else 1e-5
        assert (value - expected.value).norm() <= tolerance * expected.value.norm()
        assert found.kept[:N].equal(expected.kept)


@each(ALL)
def test_autocast_does_not_round_the_result(rule):
    x = uneven_rows(10_000) / 20
    with torch.autocast("cpu", torch.bfloat16):
        value = rule(x).value
    assert value.equal(rule(x).value)


def one_liar_fewer(rule):
    changes = {"tolerate": F - 1} if hasattr(rule, "tolerate") else {}
    if hasattr(rule, "rule"):
        changes["rule"] = one_liar_fewer(rule.rule)
    return dataclasses.replace(rule, **changes)


@each(ROBUST)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 3e38, 1e30, 1e6])
@pytest.mark.parametrize("where", [slice(0, F), slice(N - F, N)])
def test_bad_rows_leave_the_result_and_the_next_round_near_the_honest_mean(rule, bad, where):
    honest = 0.1 * torch.randn(N, 30) + 0.2
    x = honest.clone()
    x[where] = bad
    result = rule(x)
    after = rule(honest, state=result.state)
    assert (result.value - honest.mean(0)).norm() < 1.2
    assert (after.value - honest.mean(0)).norm() < 0.8
    if not np.isfinite(bad):
        assert not result.kept[where].any() and set(result.reasons.values()) >= {"not finite"}


@each(ALL)
@pytest.mark.parametrize("value", [0.0, 0.25])
def test_identical_rows_give_that_row(rule, value):
    x = torch.full((N, 9), value)
    result = rule(x, state=rule(x).state)
    torch.testing.assert_close(result.value, x[0])


@each([rule for rule in SELF_TUNING if not isinstance(rule, us.AdaptiveRobustClipping)])
def test_close_rows_are_told_apart_as_in_float64(rule):
    x = (
        1
        + 1e-4 * torch.randn(N, 100_000) * torch.tensor([1, 1, 9, 1, 1, 1, 1, 9, 1, 1, 1])[:, None]
    )
    assert rule(x).kept.equal(rule(x.double() - 1).kept)


@each(SELF_TUNING)
@settings(max_examples=8)
@given(seed=st.integers(0, 999), power=st.integers(-10, 30))
def test_scaling_every_row_scales_the_result(rule, seed, power):
    torch.manual_seed(seed)
    plain_state = scaled_state = None
    for _ in range(3):
        x = uneven_rows()
        a, b = rule(x, plain_state), rule(x * 2.0**power, scaled_state)
        plain_state, scaled_state = a.state, b.state
        assert a.kept.equal(b.kept) and a.clipped.equal(b.clipped)
        torch.testing.assert_close(b.value / 2.0**power, a.value, atol=1e-4, rtol=1e-4)


@each([rule for rule in ALL if not isinstance(rule, us.Bucketing | us.MoNNA | us.MDA | us.Bulyan)])
@settings(max_examples=8)
@given(order=st.permutations(range(N)))
def test_the_order_of_clients_does_not_matter(rule, order):
    x = uneven_rows()
    torch.testing.assert_close(rule(x[list(order)]).value, rule(x).value, atol=1e-5, rtol=1e-4)


@each(ALL)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_state_dicts_keep_their_form_and_are_not_changed(rule, dtype):
    def update(number):
        tied = (0.1 * torch.randn(2, 3)).to(dtype)
        return {
            "a": tied,
            "b": tied,
            "bias": torch.randn(4),
            "steps": torch.tensor(7 + 10**9 * (number == 3)),
        }

    updates = [update(number) for number in range(N)]
    before = copy.deepcopy(updates)
    value = rule(updates).value
    assert {k: (v.shape, v.dtype) for k, v in value.items()} == {
        k: (v.shape, v.dtype) for k, v in before[0].items()
    }
    assert value["a"].equal(value["b"])
    assert value["steps"] == 7 or isinstance(rule, us.Krum)
    torch.testing.assert_close(updates, before, atol=0, rtol=0)


@each(ALL)
@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"w": torch.ones(4)}, "wrong shape"),
        ({"v": torch.ones(3)}, "wrong keys"),
        ({"w": torch.ones(3, dtype=torch.long)}, "wrong type"),
        ({"w": "text"}, "wrong type"),
        (None, "wrong type"),
    ],
)
def test_a_malformed_reply_is_dropped_with_its_reason(rule, bad, reason):
    result = rule([bad] + [{"w": torch.ones(3)}] * (N - 1))
    assert not result.kept[0] and result.reasons[0] == reason
    torch.testing.assert_close(result.value["w"], torch.ones(3))


@each(ALL)
def test_arrays_and_lists_of_arrays_come_back_as_such(rule):
    x = uneven_rows().numpy()
    expected = rule(torch.from_numpy(x)).value.numpy()
    np.testing.assert_array_equal(rule(x).value, expected)
    np.testing.assert_array_equal(rule(list(x)).value, expected)
    first, second = rule([[row[:6].reshape(2, 3), row[6:]] for row in x]).value
    np.testing.assert_array_equal(np.r_[first.ravel(), second], expected)


@each(ALL)
def test_a_round_with_no_finite_update_gives_zero_and_a_warning(rule):
    with pytest.warns(us.NobodyKeptWarning, match="not finite"):
        result = rule(torch.full((N, 3), torch.nan))
    assert not result.kept.any() and not result.value.any()


@each(ALL)
@pytest.mark.parametrize("clients", [1, 2])
def test_very_few_clients_give_the_obvious_answer_or_the_condition(rule, clients):
    x = torch.tensor([[1.0, 2], [2, 1]])[:clients]
    if hasattr(rule, "tolerate"):
        with pytest.raises(us.UnswayedError, match=r"needs n ≥ \d·tolerate \+ \d clients"):
            rule(x)
    else:
        torch.testing.assert_close(rule(x).value, x.mean(0))


@pytest.mark.parametrize(
    "kind", [us.TrimmedMean, us.MeaMed, us.MultiKrum, us.Bulyan, us.MDA, us.SMEA, us.MoNNA, us.CAF]
)
def test_tolerating_nobody_is_the_mean(kind):
    x = uneven_rows()
    torch.testing.assert_close(kind(0)(x).value, x.mean(0))


@each(ALL)
def test_inference_mode_changes_nothing_when_threads_share_the_work(rule, threads):
    threads(2)
    x = uneven_rows(400_000).mul(0.005)
    with torch.inference_mode():
        inferred = rule(x.clone()).value
    assert torch.equal(inferred, rule(x).value)
