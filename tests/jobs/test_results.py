"""Round trips of values through a real worker and `jobdsl result`."""

import io
import json
import subprocess
import sys

import nbformat
import pandas as pd
import polars as pl
import pytest
from values.generated import generate_wide_tables
from values.test_serialization import assert_same

import jobdsl
from jobdsl.cli import results


def test_generated_tables_round_trip_through_a_job(session):
    tables = list(generate_wide_tables(seed=7, size=5))
    returned_tables = session.submit(lambda *arguments: arguments, *tables).result(120)
    for actual, expected in zip(returned_tables, tables, strict=True):
        assert_same(actual, expected)


def test_the_command_saves_all_rows(session, tmp_path):
    frame = pl.DataFrame({"id": range(2**53, 2**53 + 500), "name": "=é"})
    run = session.submit(lambda frame: {"total": (1, 2), "rows": frame}, frame, name="eod")
    run.wait(120)
    command = [sys.executable, "-m", "jobdsl", "result", "eod", "--output", "out/eod.csv", "--json"]
    process = subprocess.run(command, capture_output=True, check=True, text=True)
    assert (json.loads(process.stdout)["total"], "Only the table 'rows'" in process.stderr) == ([1, 2], True)
    assert pd.read_csv(io.BytesIO((tmp_path / "out/eod.csv").read_bytes())).to_dict("list") == frame.to_dict(
        as_series=False
    )
    results.write_result(run, output=tmp_path / "eod.parquet", notebook=None, as_json=False)
    assert pl.read_parquet("eod.parquet").equals(frame)


def test_the_output_file_is_unchanged_if_the_value_has_no_table(session, tmp_path):
    (path := tmp_path / "kept.csv").write_text("kept")
    run = session.submit(abs, -1)
    run.wait(120)
    with pytest.raises(jobdsl.Error, match="holds no table"):
        results.write_result(run, output=path, notebook=None, as_json=False)
    assert path.read_text() == "kept"


@pytest.mark.slow
def test_the_source_of_the_job_is_never_overwritten(session, tmp_path):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("1")]), source := tmp_path / "eod.ipynb")
    (link := tmp_path / "link.csv").symlink_to(source)
    original_bytes = source.read_bytes()
    run = session.submit(source)
    run.wait(120)
    for output, notebook in ((None, source), (link, None)):
        with pytest.raises(jobdsl.Error, match="the job's own source file"):
            results.write_result(run, output=output, notebook=notebook, as_json=False)
    assert source.read_bytes() == original_bytes
