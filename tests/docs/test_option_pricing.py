"""The example's prices, against values that owe nothing to its code."""

import math

import numpy as np
import pytest
from test_examples import cpu_address, gpu_address, numbers, place, refusal, run, standin_address  # noqa: F401

# ruff: noqa: F811
everywhere = pytest.mark.parametrize(
    "place", ["cpu", pytest.param("standin", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
MARKET = "--spot", 42, "--strike", 40, "--rate", 0.1, "--volatility", 0.2, "--years", 0.5


def by_quadrature(dates, sign):
    """The price in MARKET, by summing over a grid of every date's normal draw."""
    draws = np.linspace(-8, 8, 2001)
    weights = np.exp(-(draws**2) / 2) / np.exp(-(draws**2) / 2).sum()
    growth = np.exp((0.1 - 0.2**2 / 2) * 0.5 / dates + 0.2 * math.sqrt(0.5 / dates) * draws)
    if dates == 1:
        average = 42 * growth
    else:
        average, weights = 42 * np.outer(growth, 1 + growth) / 2, np.outer(weights, weights)
    return math.exp(-0.1 * 0.5) * (weights * np.maximum(sign * (average - 40), 0)).sum()


@everywhere
@pytest.mark.parametrize(("flags", "sign"), [([], 1), (["--put"], -1)])
def test_a_european_option_matches_black_scholes(run, flags, sign):
    price, error, paths, exact, _ = numbers(run("option_pricing", *MARKET, "--grains", 4, *flags))
    assert exact == pytest.approx(by_quadrature(1, sign), abs=1e-4)
    assert paths == 4e6 and abs(price - exact) < 4 * error < 0.011


@everywhere
@pytest.mark.parametrize(("flags", "sign"), [([], 1), (["--put"], -1)])
def test_an_asian_option_matches_quadrature(run, flags, sign):
    price, error, paths = numbers(run("option_pricing", "asian", *MARKET, "--dates", 2, "--grains", 4, *flags))
    assert paths == 2e6 and abs(price - by_quadrature(2, sign)) < 4 * error < 0.013


@pytest.mark.parametrize(
    ("flags", "reason"), [("--years 0", "above 0"), ("--spot nan", "above 0"), ("--rate 5", "5% is 0.05")]
)
def test_bad_arguments_are_explained(refusal, flags, reason):
    assert reason in refusal("option_pricing", *flags.split())
