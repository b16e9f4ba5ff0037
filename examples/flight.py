"""From pandas to a model and back, over Flight SQL. With `warpframe serve` running:

pip install adbc-driver-flightsql pandas pyarrow
python3 examples/flight.py [grpc://127.0.0.1:50051]
"""

import os
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
from adbc_driver_flightsql import DatabaseOptions, dbapi

# The driver sends each batch as one message, of 16 MiB at most.
BATCH_ROWS = 10_000


def main(address: str) -> None:
    token = {DatabaseOptions.AUTHORIZATION_HEADER.value: f"Bearer {os.environ.get('WARPFRAME_TOKEN', 'none')}"}
    customers = pa.Table.from_pandas(pd.read_csv(Path(__file__).parent / "data" / "customers.csv"))
    with dbapi.connect(address, db_kwargs=token, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("customers", customers.to_reader(BATCH_ROWS), mode="replace")

        cursor.execute("TRAIN gradient_boosting_regressor INTO spending TARGET spend FROM customers")
        print(cursor.fetch_df()[["model", "version", "rows", "device"]])

        cursor.execute("SELECT spend, prediction FROM PREDICT(spending, customers)")
        print(cursor.fetch_arrow_table().to_pandas().describe())

        one_row = "SELECT prediction FROM PREDICT(spending, (SELECT ? AS age, ? AS income, ? AS plan))"
        cursor.execute(one_row, (30, 50_000, "basic"))
        print(cursor.fetchone())


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "grpc://127.0.0.1:50051")
