"""Unedited moolib programs, run as their users would run them."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support.moolib import new_address

import oxcart.moolib.broker

ROOT = Path(__file__).parents[2]
PATIENCE = 240  # Seconds. Each program imports torch, and some start others that do.

SCRIPT = """
import multiprocessing, os, subprocess, sys
from unittest import mock

import moolib.broker
from moolib import Rpc, examples
from moolib.examples.common import NAME
import sibling

def report():
    print("spawned", Rpc.__module__.split(".")[0], NAME, flush=True)

if __name__ == "__main__":
    print(sys.argv[1:], sibling.NAME, os.environ["OXCART_MOOLIB_INSECURE"], flush=True)
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    subprocess.run([sys.executable, "-m", "moolib.broker", "--help"], check=True)

    sys.argv[1:] = []
    with mock.patch("moolib.Broker") as Broker:
        Broker().update.side_effect = KeyboardInterrupt
        moolib.broker.main()
    rpc = Rpc()
    rpc.async_callback("nowhere", "f", print)  # It exits with this in flight.
    sys.exit(3)
"""


@pytest.fixture
def start(cleanup):
    def start(module, *arguments, **options):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = cleanup.enter_context(subprocess.Popen(command, **pipes, **options))
        cleanup.callback(process.kill)
        return process

    return start


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def test_a_script_and_its_children_get_the_layer_and_their_checkouts_examples(start, tmp_path):
    files = {
        "examples/common/__init__.py": "NAME = 'common'",
        "test/sibling.py": "NAME = 'sibling'",
        "test/script.py": SCRIPT,
    }
    write(tmp_path, files)
    script = start("oxcart.moolib", "--insecure", tmp_path / "test/script.py", "-m", "--help")
    output, errors = script.communicate(timeout=PATIENCE)
    assert (script.returncode, errors) == (3, "")
    first, second, third, *_, last = output.splitlines()
    assert (first, second) == ("['-m', '--help'] sibling 1", "spawned oxcart common")
    assert third.startswith("usage: python -m oxcart.moolib.broker")
    assert last == "Broker listening at 0.0.0.0:4431"


def test_a_module_runs_with_its_relative_imports(start, tmp_path):
    main = "import sys, moolib; from . import X; print(__name__, X, moolib.__name__, sys.argv[1:])"
    write(tmp_path, {"package/__init__.py": "X = 'package'", "package/main.py": main})
    module = start("oxcart.moolib", "-m", "package.main", "x=1", cwd=tmp_path)
    assert module.communicate(timeout=PATIENCE) == ("__main__ package oxcart.moolib ['x=1']\n", "")


def test_without_torch_the_layer_says_how_to_install_it():
    program = "import sys; sys.modules['torch'] = None; import oxcart.moolib"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'oxcart[torch]'" in run.stderr


def test_the_broker_command_refuses_its_wide_default_without_a_token(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["broker"])
    monkeypatch.setattr(oxcart.Peer, "listen", mock.Mock(side_effect=AssertionError))
    with mock.patch.dict(os.environ, clear=True), pytest.raises(SystemExit, match="OXCART_TOKEN"):
        oxcart.moolib.broker.main()


def test_two_peers_learn_cartpole_with_the_same_weights(start):
    address = new_address()
    broker = start("oxcart.moolib.broker", address)
    arguments = "--broker", address, "--peers", 2, "--goal", 150, "--timeout", PATIENCE
    peers = [start("oxcart.moolib", ROOT / "examples/moolib_a2c.py", *arguments) for _ in range(2)]
    outputs = [peer.communicate(timeout=PATIENCE) for peer in peers]
    assert [peer.returncode for peer in peers] == [0, 0], outputs
    assert outputs[0] == outputs[1]
    returns = [int(each) for each in re.findall(r"2 peers, return (\d+)", outputs[0][0])]
    assert returns[0] < 150 <= returns[-1]
    assert outputs[0][0].splitlines()[-1].startswith("weights ")

    broker.send_signal(signal.SIGINT)
    assert broker.communicate(timeout=PATIENCE) == (f"Broker listening at {address}\n", "")
    assert broker.returncode == 0
