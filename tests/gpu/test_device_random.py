"""`gf.rng()` on a `cuda` worker. Every assertion holds for cuRAND itself, as well as for the stand-in's Philox."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import grainflow as gf
from cuda_clusters import gpu_cluster, standin_cluster

STATES = 32_768
SAMPLES = 400_000
# The known answers that come with Random123, the library of Philox's authors: counter, key and output.
KNOWN_ANSWERS = [
    ([0, 0, 0, 0], 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        0x299F31D0_A4093822,
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]
# Each call, with its exact mean and variance. CuPy changes algorithm with the parameters, so some come twice.
MOMENTS = [
    ("random", {}, 1 / 2, 1 / 12),
    ("random", {"dtype": "float32"}, 1 / 2, 1 / 12),
    ("uniform", {"low": -1, "high": 3}, 1, 16 / 12),
    ("standard_normal", {"dtype": "float32"}, 0, 1),
    ("normal", {"loc": 2, "scale": 3}, 2, 9),
    ("lognormal", {"sigma": 0.5}, math.exp(1 / 8), math.expm1(1 / 4) * math.exp(1 / 4)),
    ("exponential", {"scale": 2}, 2, 4),
    ("gamma", {"shape": 0.5, "scale": 3}, 1.5, 4.5),
    ("gamma", {"shape": 4, "scale": 3}, 12, 36),
    ("chisquare", {"df": 5}, 5, 10),
    ("beta", {"a": 0.5, "b": 0.5}, 1 / 2, 1 / 8),
    ("beta", {"a": 2, "b": 5}, 2 / 7, 10 / 392),
    ("poisson", {"lam": 4}, 4, 4),
    ("poisson", {"lam": 40}, 40, 40),
    ("binomial", {"n": 20, "p": 0.3}, 6, 4.2),
    ("binomial", {"n": 1000, "p": 0.8}, 800, 160),
    ("integers", {"low": -3, "high": 7}, 1.5, 99 / 12),
    ("integers", {"low": 0, "high": 10**12}, (10**12 - 1) / 2, 10**24 / 12),
]


@pytest.fixture(
    scope="module",
    params=[pytest.param("standin", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def cuda(request, tmp_path_factory):
    cluster = gpu_cluster(1) if request.param == "gpu" else standin_cluster(tmp_path_factory.mktemp("standin"))
    with cluster, gf.Client(cluster) as client:
        yield client


def in_a_grain(client, function):
    return client.map(lambda _: function(), [0], seed=1)[0]


def philox(counter, key):
    """The four words of Philox4x32-10."""
    a, b, c, d = counter
    high_key, low_key = divmod(key, 2**32)
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = high_c ^ b ^ low_key, low_c, high_a ^ d ^ high_key, low_a
        low_key, high_key = (low_key + 0x9E3779B9) % 2**32, (high_key + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def raw_words(rng, count):
    """The next `count` words of each state, in a column for each."""
    return rng.bit_generator.random_raw((count, STATES)).view("uint32")


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS)
def test_the_reference_gives_the_known_answers(counter, key, output):
    assert philox(counter, key) == output


def test_a_key_of_zero_gives_the_known_answer(cuda):
    words = in_a_grain(cuda, lambda: raw_words(gf.device().generator(bytes(32)), 4))
    assert words[:, 0].tolist() == KNOWN_ANSWERS[0][2]


def test_each_state_of_a_grains_generator_is_a_subsequence_of_philox(cuda):
    def draw(_):
        return int(gf.rng().bit_generator._seed), raw_words(gf.rng(), 8)

    drawn = dict(cuda.map(draw, range(3), seed=1))
    assert len(drawn) == 3
    for key, words in drawn.items():
        for state in (0, 1, 255, 256, STATES - 1):
            assert words[:, state].tolist() == philox([0, 0, state, 0], key) + philox([1, 0, state, 0], key)


def test_a_uniform_is_a_scaled_word(cuda):
    words = in_a_grain(cuda, lambda: raw_words(gf.rng(), 2))
    uniforms = in_a_grain(cuda, lambda: gf.rng().random((2, STATES), dtype="float32"))
    assert_allclose(uniforms, words / 2**32, rtol=0, atol=2**-23)


@pytest.mark.parametrize(("method", "parameters", "mean", "variance"), MOMENTS, ids=[row[0] for row in MOMENTS])
def test_the_mean_and_variance_are_within_five_standard_errors(cuda, method, parameters, mean, variance):
    drawn = in_a_grain(cuda, lambda: getattr(gf.rng(), method)(**parameters, size=SAMPLES)).astype("float64")
    squares = (drawn - mean) ** 2
    assert drawn.shape == (SAMPLES,)
    assert abs(drawn.mean() - mean) < 5 * math.sqrt(variance / SAMPLES)
    assert abs(squares.mean() - variance) < 5 * squares.std() / math.sqrt(SAMPLES)


def test_normals_have_the_right_tails(cuda):
    drawn = in_a_grain(cuda, lambda: gf.rng().standard_normal(SAMPLES))
    for bound in (-3, -2, -1, 0, 1, 2, 3):
        below = math.erfc(-bound / math.sqrt(2)) / 2
        assert abs((drawn < bound).mean() - below) < 5 * math.sqrt(below * (1 - below) / SAMPLES), bound


def test_grains_states_and_successive_draws_are_uncorrelated(cuda):
    def draw(_):
        return [gf.rng().standard_normal(STATES + 1) for _ in range(2)]

    (first, second), (of_another_grain, _) = cuda.map(draw, range(2), seed=1)
    correlations = np.corrcoef([first[1:], first[:-1], second[1:], of_another_grain[1:]])
    assert_allclose(correlations, np.eye(4), atol=5 / math.sqrt(STATES))


def test_draws_depend_on_the_seed_and_not_on_the_lanes(cuda):
    def draws(**options):
        return np.array(cuda.map(lambda _: gf.rng().standard_normal(1000), range(8), **options))

    assert_array_equal(draws(seed=1, lanes=4), draws(seed=1, lanes=1))
    assert (draws(seed=1) != draws(seed=2)).all()
