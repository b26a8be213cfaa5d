"""Schedules one-minute bars over sample trades in a temporary home, waits for the slot, and shows the outcome."""

import contextlib
import tempfile
import time
from datetime import datetime, timedelta

import numpy as np
import pandas as pd

import jobdsl

SCRIPT = """
def minuteBars(file) {
    trades = loadText(file)
    print("loaded " + trades.rows() + " trades")
    return select first(price) as open, max(price) as high, min(price) as low, last(price) as close,
                  round(wavg(price, qty), 3) as vwap, sum(qty) as volume
           from trades group by sym, minute(time) as minute order by sym, minute
}
"""


def generate_trades(count: int = 20_000) -> pd.DataFrame:
    rng = np.random.default_rng(7)
    times = pd.Timestamp("2027-01-04 09:30") + pd.to_timedelta(np.sort(rng.integers(0, 240_000, count)), "ms")
    trades = pd.DataFrame({"time": times, "sym": rng.choice(["000001", "600519", "AAPL"], count)})
    trades["price"] = (100 + pd.Series(rng.normal(0, 0.02, count)).groupby(trades["sym"]).cumsum()).round(2)
    return trades.assign(qty=100 * rng.integers(1, 20, count))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), jobdsl.connect("home") as session:
        generate_trades().to_csv("trades.csv", index=False)
        print(SCRIPT)
        session.run(SCRIPT)
        slot = datetime.now() + timedelta(seconds=3)
        cron = f"{slot.second} {slot.minute} {slot.hour} * * ?"
        session.run(f'serviceJob(`bars, minuteBars{{"trades.csv"}}, "{cron}")')
        print(job := session.job("bars"), "\n\nWaiting for the first slot...\n", flush=True)
        while not job.get_run_count():
            time.sleep(0.1)
        session.run("bars = getJobReturn(`bars, true); print getJobMessage(`bars); print ''; print bars")
        job.remove()


if __name__ == "__main__":
    main()
