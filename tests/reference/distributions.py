"""SciPy's likelihoods and quantiles, and lifelines' concordance, for models that may not split: those of the best constants."""

from typing import Any

import numpy as np
from cases import amount, case, flag, visits, x
from lifelines import WeibullFitter
from lifelines.utils import concordance_index
from scipy import optimize, stats

LEVELS = [0.001, 0.3, 0.5, 0.95]
CONSTANT = "n_estimators => 1, gamma => 1e9"
QUANTILES = f"quantiles => {LEVELS}"
NEW_COLUMNS = "quantile_0_001, quantile_0_3, quantile_0_5, quantile_0_95, prediction"


class Tweedie:
    """A Poisson number of gamma terms, summed as it is defined."""

    def __init__(self, mean: float, dispersion: float, power: float) -> None:
        self.rate, counts = mean ** (2 - power) / (dispersion * (2 - power)), np.arange(1, 200)[:, None]
        self.chances, self.mean = stats.poisson.pmf(counts, self.rate), lambda: mean
        self.sums = stats.gamma(
            counts * (2 - power) / (power - 1), scale=dispersion * (power - 1) * mean ** (power - 1)
        )

    def logpdf(self, y: np.ndarray) -> np.ndarray:
        return np.where(y > 0, np.log((self.chances * self.sums.pdf(y + (y == 0))).sum(0)), -self.rate)

    def ppf(self, levels: list[float]) -> list[float]:
        def excess(y: float, level: float) -> float:
            return float(np.exp(-self.rate) + (self.chances * self.sums.cdf(y)).sum() - level)

        return [optimize.brentq(excess, 0, 1e4, (q,)) if excess(0, q) < 0 else 0.0 for q in levels]


def best(options: str, target: str, y: np.ndarray, family: Any, start: list[float]) -> None:
    def surprise(parameters: np.ndarray) -> float:
        fitted = family(*parameters)
        return float(-(fitted.logpmf if hasattr(fitted, "logpmf") else fitted.logpdf)(y).mean())

    found = optimize.minimize(surprise, start, method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-14})
    fitted, rows = family(*found.x), f"(SELECT a, {target} AS y FROM t)"
    train = f"TRAIN natural_boosting(distribution => {options}, {CONSTANT}) INTO m TARGET y FROM {rows}"
    read = f"SELECT * EXCLUDE (a, y, {NEW_COLUMNS}), {NEW_COLUMNS} FROM PREDICT(m, {rows}, {QUANTILES}) LIMIT 1"
    case(f"natural boosting, {options}", f"{train}; {read}", [*found.x, *fitted.ppf(LEVELS), fitted.mean()], 1e-3)
    case(f"natural boosting, {options}, nll", f"SELECT nll FROM EVALUATE(m, {rows})", [found.fun], 1e-7)


def distributions() -> None:
    size, sized = np.abs(amount), "abs(amount)"
    best("'normal'", "amount", amount, stats.norm, [0, 1])
    best("'lognormal'", sized, size, lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc)), [0, 1])
    best("'gamma'", sized, size, lambda mean, shape: stats.gamma(shape, scale=mean / shape), [1, 1])
    best("'poisson'", "visits", visits, stats.poisson, [1])
    heavy = amount * np.sqrt(size)
    best("'student_t'", "amount * sqrt(abs(amount))", heavy, lambda loc, scale, df: stats.t(df, loc, scale), [1, 9, 3])
    best("'negative_binomial'", "visits * visits", visits**2, lambda mean, n: stats.nbinom(n, n / (n + mean)), [2, 1])
    best("'tweedie', power => 1.3", "visits * abs(amount)", visits * size, lambda *two: Tweedie(*two, 1.3), [9, 9])

    fitted, rows = WeibullFitter().fit(size, flag), "(SELECT a, flag, abs(amount) AS y FROM t)"
    train = f"TRAIN weibull_boosting(event => 'flag', {CONSTANT}) INTO m TARGET y FROM {rows}"
    read = f"SELECT * EXCLUDE (a, flag, y) FROM PREDICT(m, {rows}, quantiles => [0.1], times => [2]) LIMIT 1"
    expected = [fitted.median_survival_time_, fitted.lambda_, fitted.rho_, fitted.percentile(0.9), fitted.predict(2)]
    case("weibull boosting", f"{train}; {read}", expected, 1e-3)
    scores = [0.5, -fitted.log_likelihood_ / len(size)]
    case("weibull boosting, scores", f"SELECT concordance, nll FROM EVALUATE(m, {rows})", scores, 1e-7)
    expected = [concordance_index(visits, np.round(x[:, 0]), flag), concordance_index(amount, x[:, 1])]
    both = "concordance_index(visits, round(a), flag), concordance_index(amount, b)"
    case("concordance", f"SELECT {both} FROM t /* cpu */", expected, 1e-12)
