import json
import sys

import pytest

from data_pipeline.errors import UserError
from experiments.speed.commands import seconds_and_gigabytes
from tests.toy import ROOT, finish, start


def test_the_serving_benchmark_times_servers_that_give_the_same_replies(chat_run, torch):
    script = (ROOT / "experiments/benchmark.py", "serving")
    figures = json.loads(finish(start(chat_run, "--alone", 2, "--together", 16, "--soak", 10, program=script))[0])
    assert figures["transformers"]["tokens a second, 16 at once"] > 0
    assert int(figures["transformers"]["replies like ours"].split()[0]) >= 16
    assert figures["ours"]["statuses of 200 at once"].keys() <= {"200", "429"}
    assert figures["ours"]["statuses of 200 at once"]["200"] >= 16
    assert figures["ours"]["statuses of the short requests"] == {"200": 10}


def test_a_failing_command_stops_the_commands_benchmark():
    assert float(seconds_and_gigabytes([sys.executable, "-c", "x = b'x' * 10**9"], {})[1]) >= 1
    with pytest.raises(UserError, match="no such run"):
        seconds_and_gigabytes([sys.executable, "-c", "exit('no such run')"], {})
