"""The least-squares problems of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981), from their formulas.

All 35 are here, and five more sizes of those that the paper gives in several. Each is run from 1,
10 and 100 times its standard start.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

START_SCALES = 1, 10, 100


class Problem(NamedTuple):
    """`minima` are the published sums of squares, with those of local minima and at infinity."""

    residual: Callable
    start: np.ndarray
    minima: tuple[float, ...]

    def get_start(self, scale):
        """A start of zero is shifted rather than scaled, as in MINPACK's test drivers."""
        return self.start * scale if self.start.any() or scale == 1 else self.start + scale

    def is_published_minimum(self, sum_of_squares, floor):
        return any(abs(sum_of_squares - x) <= 1e-3 * x + floor for x in self.minima)


PROBLEMS = {}


def add_problem(name, residual, start, *minima):
    def evaluate(x):
        parts = residual(x)
        return jnp.hstack(parts) if isinstance(parts, tuple) else parts

    PROBLEMS[name] = Problem(evaluate, np.array(start, float), minima or (0,))


def count_to(last):
    return np.arange(1.0, last + 1)


def parse_numbers(text):
    return np.array(text.split(), float)


BARD = parse_numbers(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.10 4.39")
GAUSSIAN = parse_numbers(".0009 .0044 .0175 .0540 .1295 .2420 .3521 .3989")
MEYER = parse_numbers("""34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427
    3820 3307 2872""")
KOWALIK_Y = parse_numbers(".1957 .1947 .1735 .1600 .0844 .0627 .0456 .0342 .0323 .0235 .0246")
KOWALIK_U = parse_numbers("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625")
OSBORNE_1 = parse_numbers(""".844 .908 .932 .936 .925 .908 .881 .850 .818 .784 .751 .718 .685 .658
    .628 .603 .580 .558 .538 .522 .506 .490 .478 .467 .457 .448 .438 .431 .424 .420 .414 .411
    .406""")
OSBORNE_2 = parse_numbers("""1.366 1.191 1.112 1.013 .991 .885 .831 .847 .786 .725 .746 .679 .608
    .655 .616 .606 .602 .626 .651 .724 .649 .649 .694 .644 .624 .661 .612 .558 .533 .495 .500 .423
    .395 .375 .372 .391 .396 .405 .428 .429 .523 .562 .607 .653 .672 .708 .633 .668 .645 .632 .591
    .559 .597 .625 .739 .710 .729 .720 .636 .581 .428 .292 .162 .098 .054""")


def evaluate_rosenbrock(x):
    return 10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]


def evaluate_freudenstein_roth(x):
    a, b = x
    return a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b


def evaluate_powell_badly_scaled(x):
    return 1e4 * x[0] * x[1] - 1, jnp.exp(-x[0]) + jnp.exp(-x[1]) - 1.0001


def evaluate_brown_badly_scaled(x):
    return x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2


def evaluate_beale(x):
    return tuple(y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1))


def evaluate_jennrich_sampson(x):
    i = count_to(10)
    return 2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])


def evaluate_helical_valley(x):
    turns = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + 0.5 * (x[0] < 0)
    return 10 * (x[2] - 10 * turns), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]


def evaluate_bard(x):
    u = count_to(15)
    return BARD - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2])


def evaluate_gaussian(x):
    t = (8 - count_to(15)) / 2
    return x[0] * jnp.exp(-x[1] * (t - x[2]) ** 2 / 2) - np.r_[GAUSSIAN, GAUSSIAN[-2::-1]]


def evaluate_meyer(x):
    return x[0] * jnp.exp(x[1] / (45 + 5 * count_to(16) + x[2])) - MEYER


def evaluate_gulf(x):
    t = count_to(10) / 100
    return jnp.exp(-(jnp.abs(25 + (-50 * np.log(t)) ** (2 / 3) - x[1]) ** x[2]) / x[0]) - t


def evaluate_box(x):
    t = count_to(10) / 10
    return jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


def evaluate_powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2


def evaluate_wood(x):
    a, b, c, d = x
    valleys = 10 * (b - a * a), 1 - a, 90**0.5 * (d - c * c), 1 - c
    return *valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5


def evaluate_kowalik_osborne(x):
    u = KOWALIK_U
    return KOWALIK_Y - x[0] * (u * u + u * x[1]) / (u * u + u * x[2] + x[3])


def evaluate_brown_dennis(x):
    t = count_to(20) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


def evaluate_osborne_1(x):
    t = 10 * np.arange(33.0)
    return OSBORNE_1 - x[0] - x[1] * jnp.exp(-t * x[3]) - x[2] * jnp.exp(-t * x[4])


def evaluate_biggs(x):
    t = count_to(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y


def evaluate_osborne_2(x):
    t = np.arange(65.0) / 10
    peaks = sum(x[k] * jnp.exp(-((t - x[k + 7]) ** 2) * x[k + 4]) for k in (1, 2, 3))
    return OSBORNE_2 - x[0] * jnp.exp(-t * x[4]) - peaks


def evaluate_watson(x):
    t, powers = count_to(29)[:, None] / 29, np.arange(len(x))
    return (powers * t ** (powers - 1.0)) @ x - (t**powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1


def evaluate_penalty_1(x):
    return 1e-5**0.5 * (x - 1), x @ x - 0.25


def evaluate_penalty_2(x):
    i, terms = count_to(len(x)), jnp.exp(x / 10)
    y = np.exp(i[1:] / 10) + np.exp(i[:-1] / 10)
    penalties = jnp.hstack([terms[1:] + terms[:-1] - y, terms[1:] - np.exp(-0.1)])
    return x[0] - 0.2, 1e-5**0.5 * penalties, i[::-1] @ x**2 - 1


def evaluate_variably_dimensioned(x):
    total = count_to(len(x)) @ (x - 1)
    return x - 1, total, total**2


def evaluate_trigonometric(x):
    return len(x) - jnp.cos(x).sum() + count_to(len(x)) * (1 - jnp.cos(x)) - jnp.sin(x)


def evaluate_brown_almost_linear(x):
    return x[:-1] + x.sum() - (len(x) + 1), jnp.prod(x) - 1


def evaluate_boundary_value(x):
    step, padded = 1 / (len(x) + 1), jnp.pad(x, 1)
    return 2 * x - padded[:-2] - padded[2:] + step**2 * (x + step * count_to(len(x)) + 1) ** 3 / 2


def evaluate_integral_equation(x):
    step = 1 / (len(x) + 1)
    t = step * count_to(len(x))
    green = np.minimum.outer(t, t) * (1 - np.maximum.outer(t, t))
    return x + step / 2 * green @ (x + t + 1) ** 3


def evaluate_broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


def evaluate_broyden_banded(x):
    band = np.tri(len(x), k=1) - np.tri(len(x), k=-6) - np.eye(len(x))
    return x * (2 + 5 * x * x) + 1 - band @ (x * (1 + x))


def evaluate_linear_full_rank(x):
    return jnp.pad(x, (0, 10 - len(x))) - x.sum() / 5 - 1


def evaluate_linear_rank_1(x):
    return count_to(10) * (count_to(len(x)) @ x) - 1


def evaluate_linear_rank_1_with_zeros(x):
    return np.r_[0, count_to(8), 0] * (count_to(len(x))[1:-1] @ x[1:-1]) - 1


def evaluate_chebyquad(x):
    polynomials = [jnp.ones_like(x), 2 * x - 1]
    while len(polynomials) <= len(x):
        polynomials.append(2 * polynomials[1] * polynomials[-1] - polynomials[-2])
    integrals = [0 if i % 2 else -1 / (i * i - 1) for i in range(1, len(x) + 1)]
    return jnp.stack(polynomials[1:]).mean(1) - np.array(integrals)


GRID = count_to(10) / 11
add_problem("rosenbrock", evaluate_rosenbrock, [-1.2, 1])
add_problem("freudenstein_roth", evaluate_freudenstein_roth, [0.5, -2], 0, 48.9842)
add_problem("powell_badly_scaled", evaluate_powell_badly_scaled, [0, 1])
add_problem("brown_badly_scaled", evaluate_brown_badly_scaled, [1, 1])
add_problem("beale", evaluate_beale, [1, 1])
add_problem("jennrich_sampson", evaluate_jennrich_sampson, [0.3, 0.4], 124.362)
add_problem("helical_valley", evaluate_helical_valley, [-1, 0, 0])
add_problem("bard", evaluate_bard, [1, 1, 1], 8.21487e-3, 17.4286)
add_problem("gaussian", evaluate_gaussian, [0.4, 1, 0], 1.12793e-8)
add_problem("meyer", evaluate_meyer, [0.02, 4000, 250], 87.9458)
add_problem("gulf", evaluate_gulf, [5, 2.5, 0.15])
add_problem("box", evaluate_box, [0, 10, 20])
add_problem("powell_singular", evaluate_powell_singular, [3, -1, 0, 1])
add_problem("wood", evaluate_wood, [-3, -1, -3, -1])
add_problem(
    "kowalik_osborne", evaluate_kowalik_osborne, [0.25, 0.39, 0.415, 0.39], 3.07505e-4, 1.02734e-3
)
add_problem("brown_dennis", evaluate_brown_dennis, [25, 5, -5, -1], 85822.2)
add_problem("osborne_1", evaluate_osborne_1, [0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
add_problem("biggs", evaluate_biggs, [1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
add_problem(
    "osborne_2", evaluate_osborne_2, [1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2
)
for size, minimum in (6, 2.28767e-3), (9, 1.39976e-6), (12, 4.72238e-10):
    add_problem(f"watson_{size}", evaluate_watson, np.zeros(size), minimum)
add_problem("extended_rosenbrock", evaluate_rosenbrock, [-1.2, 1] * 5)
add_problem("extended_powell", evaluate_powell_singular, [3, -1, 0, 1] * 3)
for size, first, second in (4, 2.24997e-5, 9.37629e-6), (10, 7.08765e-5, 2.93660e-4):
    add_problem(f"penalty_1_{size}", evaluate_penalty_1, count_to(size), first)
    add_problem(f"penalty_2_{size}", evaluate_penalty_2, [0.5] * size, second)
add_problem("variably_dimensioned", evaluate_variably_dimensioned, 1 - count_to(10) / 10)
add_problem("trigonometric", evaluate_trigonometric, [0.1] * 10, 0, 2.79506e-5)
add_problem("brown_almost_linear", evaluate_brown_almost_linear, [0.5] * 10, 0, 1)
add_problem("boundary_value", evaluate_boundary_value, GRID * (GRID - 1))
add_problem("integral_equation", evaluate_integral_equation, GRID * (GRID - 1))
add_problem("broyden_tridiagonal", evaluate_broyden_tridiagonal, [-1] * 10)
add_problem("broyden_banded", evaluate_broyden_banded, [-1] * 10)
add_problem("linear_full_rank", evaluate_linear_full_rank, [1] * 5, 5)
add_problem("linear_rank_1", evaluate_linear_rank_1, [1] * 5, 10 * 9 / (2 * 21))
add_problem("linear_rank_1_with_zeros", evaluate_linear_rank_1_with_zeros, [1] * 5, 124 / 34)
for size, minimum in (8, 3.51687e-3), (9, 0):
    add_problem(f"chebyquad_{size}", evaluate_chebyquad, count_to(size) / (size + 1), minimum)
