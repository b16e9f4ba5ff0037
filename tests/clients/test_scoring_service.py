"""examples/scoring_service.rs, which `cargo test` builds beside the binary that WARPFRAME names."""

import http.client
import json
import os
import subprocess
import time
from pathlib import Path

import pytest


def test_it_scores_and_takes_up_a_new_version(tmp_path):
    binary, environment = Path(os.environ["WARPFRAME"]), os.environ | {"WARPFRAME_MODELS": str(tmp_path)}

    def train(slope):
        sql = f"TRAIN linear_regression INTO m TARGET y AS SELECT value AS x, {slope} * value AS y FROM range(9)"
        subprocess.run([binary, "-c", sql], env=environment, capture_output=True, check=True)

    def post(row):
        connection.request("POST", "/predict", json.dumps(row))
        response = connection.getresponse()
        return response.status, json.load(response)

    train(2)
    command = [binary.parent / "examples" / "scoring_service", "m", "127.0.0.1:0"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as service:
        try:
            connection = http.client.HTTPConnection(service.stdout.readline().split()[-1])
            assert post({"x": 1.5}) == (200, {"version": 1, "prediction": pytest.approx(3)})
            assert post({"z": 1}) == (400, {"error": 'the model needs column "x", which is missing'})
            train(3)
            deadline = time.monotonic() + 30
            while post({"x": 2})[1]["version"] == 1 and time.monotonic() < deadline:
                time.sleep(0.05)
            assert post({"x": 2}) == (200, {"version": 2, "prediction": pytest.approx(6)})
        finally:
            service.terminate()
