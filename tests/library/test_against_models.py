"""Built-ins against Python's math functions, and each window variant of a statistic against a loop over windows."""

import math
import statistics as st

import numpy as np
import pandas as pd
import pytest

from jobdsl.lang import Interpreter
from jobdsl.values import from_python, to_python
from jobdsl.values.context import Context

X = np.array([3.0, 1.5, 4.0, 1.0, 5.5, 9.0, 2.0, 6.0, 5.0, 3.5])
Y = np.array([2.0, 7.0, 1.0, 8.0, 2.5, 8.5, 1.5, 3.0, 4.5, 9.0])
S = np.array([5, 3, 8, 1, 9, 2, 7, 4, 0, 6])
T = np.array([1, 2, 3, 4, 5, 6, 8, 9, 10, 11])


@pytest.fixture
def run(tmp_path):
    interpreter = Interpreter(Context(home=tmp_path))
    interpreter.variables.update({name: from_python(data) for name, data in zip("XYST", (X, Y, S, T), strict=True)})
    return lambda text: to_python(interpreter.run(text))


def compute_moment(x, power):
    return np.mean((x - x.mean()) ** power) / x.std() ** power


UNARY_MODELS = {
    "avg": st.fmean, "count": len, "sum": sum, "prod": math.prod, "min": min, "max": max,
    "sum2": lambda x: sum(x**2), "sum3": lambda x: sum(x**3), "sum4": lambda x: sum(x**4),
    "std": st.stdev, "stdp": st.pstdev, "var": st.variance, "varp": st.pvariance,
    "skew": lambda x: compute_moment(x, 3), "kurtosis": lambda x: compute_moment(x, 4),
    "first": lambda x: x[0], "firstnot": lambda x: x[0], "last": lambda x: x[-1], "lastnot": lambda x: x[-1],
    "imin": np.argmin, "iminlast": np.argmin, "imax": np.argmax, "imaxlast": np.argmax,
    "mad": lambda x: np.abs(x - x.mean()).mean(), "rms": lambda x: math.sqrt(st.fmean(x**2)),
    "sem": lambda x: st.stdev(x) / math.sqrt(len(x)),
}  # fmt: skip
BINARY_MODELS = {
    "corr": st.correlation, "covar": st.covariance, "covarp": lambda x, y: st.covariance(x, y) * (1 - 1 / len(x)),
    "beta": lambda y, x: st.linear_regression(x, y).slope, "wsum": lambda x, y: x @ y, "wsum2": lambda x, y: x**2 @ y,
    "wavg": st.fmean, "euclidean": math.dist,
}  # fmt: skip


def get_model(statistic):
    """Return the script's argument list for `statistic`, and a function that computes it for some row indices."""
    if statistic.lower() in UNARY_MODELS:
        return "X", lambda rows: UNARY_MODELS[statistic.lower()](X[rows])
    return "X, Y", lambda rows: BINARY_MODELS[statistic.lower()](X[rows], Y[rows])


@pytest.mark.parametrize(
    "name", ["covarp", "euclidean", "iminLast", "mad", "rms", "sem", "stdp", "sum2", "sum3", "sum4", "wsum2"]
)
def test_an_aggregate(run, name):
    arguments, model = get_model(name)
    assert run(f"{name}({arguments})") == pytest.approx(model(np.arange(len(X))))


WINDOWED = """
cumavg cumbeta cumcorr cumcount cumcovar cumcovarp cumfirstNot cummax cumprod cumstdp cumsum2 cumsum3 cumsum4 cumvar
cumvarp cumwavg cumwsum mbeta mcovar mcovarp mfirstNot mimaxLast mkurtosis mlast mlastNot mmad mprod mstdp msum2 mvarp
mwavg mwsum tmavg tmbeta tmcorr tmcovar tmcovarp tmfirst tmlast tmmax tmmin tmprod tmskew tmstd tmstdp tmsum2 tmvarp
tmwavg tmwsum cumavgTopN cumbetaTopN cumcorrTopN cumcovarTopN cumcovarpTopN cumkurtosisTopN cumskewTopN cumstdTopN
cumstdpTopN cumsumTopN cumvarTopN cumvarpTopN cumwsumTopN mavgTopN mbetaTopN mcorrTopN mcovarTopN mcovarpTopN
mkurtosisTopN mskewTopN mstdTopN mstdpTopN mvarTopN mvarpTopN mwsumTopN tmavgTopN tmbetaTopN tmcorrTopN tmcovarTopN
tmcovarpTopN tmkurtosisTopN tmskewTopN tmstdTopN tmstdpTopN tmsumTopN tmvarTopN tmvarpTopN tmwsumTopN
"""
FAMILIES = {
    "cum": ("{name}({arguments}{top})", lambda row: np.arange(row + 1)),
    "tm": ("{name}(T, {arguments}, 6{top})", lambda row: np.flatnonzero((T[row] - 6 < T) & (T[row] >= T))),
    "m": ("{name}({arguments}, 5{top})", lambda row: np.arange(row - 4, row + 1)),
}


@pytest.mark.parametrize("name", WINDOWED.split())
def test_a_window(run, name):
    family = next(filter(name.startswith, FAMILIES))
    is_top = name.endswith("TopN")
    arguments, model = get_model(name.removeprefix(family).removesuffix("TopN"))
    call, get_window = FAMILIES[family]
    windows = [get_window(row) for row in range(4, len(X))]
    expected = [model(rows[np.argsort(S[rows])[:4]] if is_top else rows) for rows in windows]
    actual = run(
        call.format(name=name, arguments=f"{arguments}, S" if is_top else arguments, top=", 4" if is_top else "")
    )
    assert list(actual[4:]) == pytest.approx(expected)


ROW_FUNCTIONS = """
rowBeta rowCorr rowCount rowCovar rowCovarp rowEuclidean rowImax rowImaxLast rowImin rowIminLast rowKurtosis
rowMin rowProd rowSkew rowStdp rowSum2 rowVar rowVarp rowWsum
"""


@pytest.mark.parametrize("name", ROW_FUNCTIONS.split())
def test_a_statistic_of_each_row(run, name):
    arguments, model = get_model(name.removeprefix("row"))
    matrices = ", ".join(f"({vector} $ 2:5)" for vector in arguments.split(", "))
    assert list(run(f"{name}({matrices})")) == pytest.approx([model(np.arange(row, 10, 2)) for row in (0, 1)])


MATH_FUNCTIONS = {
    **{name: getattr(math, name) for name in ["acos", "asinh", "atan", "atanh", "cbrt", "cos", "cosh", "exp2"]},
    **{name: getattr(math, name) for name in ["expm1", "log10", "log1p", "log2", "sin", "sinh", "tan", "tanh"]},
    "deg2rad": math.radians, "rad2deg": math.degrees, "reciprocal": lambda x: 1 / x, "square": lambda x: x * x,
}  # fmt: skip


@pytest.mark.parametrize("name", MATH_FUNCTIONS)
def test_a_function_of_each_item(run, name):
    assert list(run(f"{name}(X / 10)")) == pytest.approx(list(map(MATH_FUNCTIONS[name], X / 10)))


# Parameters for which the probability has a closed form, a value, the probability up to it, and the mean.
DISTRIBUTIONS = [
    ("cdfBeta invBeta randBeta", "2, 1", 0.5, 0.25, 2 / 3),
    ("cdfChiSquare invChiSquare randChiSquare", "2", 3, 1 - math.exp(-1.5), 2),
    ("cdfExp invExp randExp", "4", 2, 1 - math.exp(-0.5), 4),
    ("cdfF invF randF", "2, 10", 1, 1 - 1.2**-5, 1.25),
    ("cdfGamma invGamma randGamma", "2, 3", 3, 1 - 2 / math.e, 6),
    ("cdfLogistic invLogistic randLogistic", "1, 2", 3, 1 / (1 + 1 / math.e), 1),
    ("cdfNormal invNormal randNormal", "1, 2", 3, st.NormalDist(1, 2).cdf(3), 1),
    ("cdfNormal invNormal norm", "5, 1", 5, 0.5, 5),
    ("cdfStudent invStudent randStudent", "4", 2, 0.5 + 5 * math.sqrt(2) / 16, 0),
    ("cdfBinomial invBinomial randBinomial", "3, 0.5", 1, 0.5, 1.5),
    ("cdfPoisson invPoisson randPoisson", "2", 1, 3 * math.exp(-2), 2),
]


@pytest.mark.parametrize(("names", "parameters", "value", "probability", "mean"), DISTRIBUTIONS)
def test_a_distribution(run, names, parameters, value, probability, mean):
    cdf, inverse, draw = names.split()
    assert run(f"{cdf}({parameters}, {value})") == pytest.approx(probability)
    assert run(f"{inverse}({parameters}, {probability - 1e-9})") == pytest.approx(value)
    assert run(f"setRandomSeed(1); avg({draw}({parameters}, 40000))") == pytest.approx(mean, abs=0.1)


def test_uniform_numbers(run):
    assert run("setRandomSeed(1); x = randUniform(1, 5, 9999); round([min(x), avg(x), max(x)])").tolist() == [1, 3, 5]


def compute_ema(values, window, alpha):
    """Return TA-Lib's exponential average of `values`, which starts from the mean of the first `window`."""
    values = list(values.dropna())
    series = pd.Series(
        [st.fmean(values[:window]), *values[window:]], index=range(len(X) - len(values) + window - 1, len(X))
    )
    return series.ewm(alpha=alpha, adjust=False).mean()


def test_the_averages_of_technical_analysis(run):
    x = pd.Series(X)
    once = compute_ema(x, 3, 0.5)
    twice = compute_ema(once, 3, 0.5)
    kama = [X[2]]
    for row in range(3, len(X)):
        efficiency = abs(X[row] - X[row - 3]) / np.abs(np.diff(X[row - 3 : row + 1])).sum()
        kama.append(kama[-1] + (efficiency * (2 / 3 - 2 / 31) + 2 / 31) ** 2 * (X[row] - kama[-1]))
    for call, expected in {
        "gema(X, 3, 0.25)": compute_ema(x, 3, 0.25),
        "wilder(X, 3)": compute_ema(x, 3, 1 / 3),
        "dema(X, 3)": 2 * once - twice,
        "tema(X, 3)": 3 * once - 3 * twice + compute_ema(twice, 3, 0.5),
        "trima(X, 3)": x.rolling(2).mean().rolling(2).mean(),
        "kama(X, 3)": pd.Series(kama[1:]),
    }.items():
        assert list(pd.Series(run(call)).dropna()) == pytest.approx(list(expected.dropna())), call
