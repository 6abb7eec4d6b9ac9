"""Sessions and streams at exit, across a fork and under Ctrl-C, with only NumPy installed."""

import pytest
from support.programs import make_bare_site, run_program


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    site = make_bare_site(tmp_path_factory.mktemp("site"))
    return lambda program: run_program("state_programs", program, site=site).splitlines()


def test_exit_cleans_up_each_session_and_stream_once(run):
    ended = run("exit_with_all_open")
    assert sorted(ended) == ["add", "add_async", "count", "count_async", "steps"]


def test_a_forked_child_can_neither_use_nor_end_them(run):
    assert run("fork_with_all_open") == ["fork"] * 4


def test_ctrl_c_leaves_a_stream_open_and_a_session_in_doubt(run):
    assert run("interrupt") == ["0"]
