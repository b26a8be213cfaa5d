"""The results that the sample home stores, one for each serialization format."""

import datetime
from fractions import Fraction

import numpy as np
import pandas as pd

VALUES = {
    "plain": {"a": [1, None, "é"]},
    "date": datetime.date(2027, 1, 4),
    "mapping": {"day": datetime.date(2027, 1, 4)},
    "frame": pd.DataFrame({"sym": ["000001"]}, index=pd.DatetimeIndex(["2027-01-04"], name="day")),
    "array": np.arange(3),
    "pickled": Fraction(1, 3),
}
