"""The server, through Python's ADBC driver: WARPFRAME=target/debug/warpframe pytest tests/clients"""

import datetime
import decimal
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi

TOKEN = "a-test-token"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    command = [Path(os.environ["WARPFRAME"]).resolve(), "serve", "--listen", "127.0.0.1:0", "--log", "debug"]
    environment = os.environ | {"WARPFRAME_TOKEN": TOKEN, "WARPFRAME_MODELS": str(root / "models")}
    with subprocess.Popen(command, cwd=root, env=environment, stderr=subprocess.PIPE, text=True) as server:
        found, log = server.stderr.readline().split()[-1], []
        reader = threading.Thread(target=lambda: log.extend(server.stderr))
        reader.start()
        yield f"grpc://{found}"
        server.terminate()
        reader.join()
    assert server.returncode == 0
    assert log and TOKEN not in "".join(log)


def connect(address, password=TOKEN):
    return dbapi.connect(address, db_kwargs={"username": "anyone", "password": password}, autocommit=True)


@pytest.fixture
def cursor(address):
    with connect(address) as connection, connection.cursor() as cursor:
        yield cursor


def rows(cursor, sql, parameters=None):
    cursor.execute(sql, parameters)
    return cursor.fetchall()


def test_the_example_runs(address):
    example = [sys.executable, "examples/flight.py", address]
    printed = subprocess.check_output(example, env=os.environ | {"WARPFRAME_TOKEN": TOKEN}, text=True)
    assert "spending" in printed and "600" in printed


def test_pandas_in_and_predictions_out(cursor):
    x = np.arange(50_000.0)
    frame = pd.DataFrame({"X": x, "kind": pd.Categorical(np.where(x % 2, "odd", "even")), "y": 3 * x + 10 * (x % 2)})
    assert cursor.adbc_ingest("frame", pa.Table.from_pandas(frame)) == len(frame)
    cursor.execute("TRAIN linear_regression INTO line TARGET y FROM frame")
    cursor.execute("SELECT y, kind, prediction FROM PREDICT(line, frame)")
    scored = cursor.fetch_arrow_table()
    assert scored.num_rows == len(frame) and not pa.types.is_dictionary(scored["kind"].type)
    np.testing.assert_allclose(scored["prediction"], scored["y"], atol=1e-4)
    one_row = "SELECT prediction FROM PREDICT(line, (SELECT ? AS x, ? AS kind))"
    assert rows(cursor, one_row, (2, "odd")) == [(pytest.approx(16),)]
    assert rows(cursor, one_row, (2.5, "even")) == [(pytest.approx(7.5),)]
    # TRAIN's result was never fetched.
    assert [row[:2] for row in rows(cursor, "SHOW MODELS") if row[0] == "line"] == [("line", 1)]


def test_parameters_come_back_as_they_went(cursor):
    values = (1, 1, 2.5, "it's; --", b"\0", None, True, datetime.date(2024, 2, 29), decimal.Decimal("1.50"), [1, 2])
    assert rows(cursor, "SELECT " + ", ".join("?" * len(values)), values) == [values]


def test_updates_and_the_modes_of_ingest(cursor):
    cursor.execute("CREATE TABLE pairs (n INT, s TEXT DEFAULT 'none')")
    cursor.executemany("INSERT INTO pairs VALUES (?, ?)", [(1, "a"), (2, None)])
    assert cursor.rowcount == 2
    cursor.adbc_ingest("pairs", pa.table({"s": ["c"], "n": [3]}), mode="append")
    cursor.adbc_ingest("pairs", pa.table({"n": [4]}), mode="create_append")
    for mode, table, message in [
        ("create", pa.table({"n": [5]}), "already exists"),
        ("append", pa.table({"m": [5]}), 'no column "m"'),
        ("append", pa.table({"n": ["5", "five"]}), "five"),
    ]:
        with pytest.raises(dbapi.Error, match=message):
            cursor.adbc_ingest("pairs", table, mode=mode)
    assert rows(cursor, "FROM pairs ORDER BY n") == [(1, "a"), (2, None), (3, "c"), (4, "none")]


def test_metadata(cursor):
    cursor.execute("CREATE VIEW listed AS SELECT 1 AS n, 'a' AS s")
    connection = cursor.connection
    assert connection.adbc_get_info()["vendor_name"] == "Warpframe"
    assert connection.adbc_get_table_types() == ["TABLE", "VIEW"]
    assert connection.adbc_get_table_schema("listed").types == [pa.int64(), pa.string()]
    (catalog,) = connection.adbc_get_objects(table_name_filter="list%").read_all().to_pylist()
    (table,) = catalog["catalog_db_schemas"][0]["db_schema_tables"]
    assert (table["table_type"], [column["column_name"] for column in table["table_columns"]]) == ("VIEW", ["n", "s"])
    assert cursor.adbc_execute_schema("TRAIN kmeans INTO never FROM listed").names[0] == "model"
    assert "never" not in [row[0] for row in rows(cursor, "SHOW MODELS")]


def test_cancelling_keeps_the_connection(cursor):
    threading.Timer(0.3, cursor.adbc_cancel).start()
    started = time.monotonic()
    with pytest.raises((dbapi.Error, pa.ArrowException), match="(?i)cancel"):
        rows(cursor, "SELECT sum(value % 7) FROM range(1000000000000)")
    assert time.monotonic() - started < 10
    assert rows(cursor, "SELECT 1") == [(1,)]


def test_errors_name_the_cause(address, cursor):
    with pytest.raises(dbapi.ProgrammingError, match=r'there is no column "b".*line 1, column 8'):
        cursor.execute("SELECT b FROM (SELECT 1 AS a)")
    with pytest.raises(dbapi.Error, match="UNAUTHENTICATED"):
        connect(address, "wrong")


def test_an_upload_that_fails_midway_leaves_no_table(cursor):
    batch = pa.record_batch({"n": range(1000)})

    def batches():
        yield batch
        time.sleep(0.2)
        raise OSError("the source is gone")

    for _ in range(5):
        with pytest.raises((dbapi.Error, OSError)):
            cursor.adbc_ingest("half", pa.RecordBatchReader.from_batches(batch.schema, batches()))
        time.sleep(0.1)
        with pytest.raises(dbapi.Error, match='no table "half"'):
            cursor.execute("FROM half")
