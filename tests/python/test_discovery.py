"""Names that are found through neighbours, and globs."""

import collections
import socket

import pytest
from support.links import transport_option
from support.relay import Relay
from support.service import Gate
from support.waiting import PROMPT, eventually, results

import oxcart


@pytest.fixture
def hub(make_peer):
    return make_peer("hub")


@pytest.fixture
def join(make_peer, hub):
    """Makes a peer that knows only the hub's address, and answers "who" with its name."""
    address = hub.listen()

    def join(name, listen="127.0.0.1:0", advertise=None, **options):
        peer = make_peer(name, **options)
        peer.define("who", lambda: name)
        if listen:
            peer.listen(listen, advertise=advertise)
        peer.connect(address)
        return peer

    return join


def timeout_text(peer, to):
    error = peer.remote(to, timeout=0.1).who.submit().exception()
    assert (type(error), error.may_have_run) == (oxcart.Timeout, False)
    return str(error)


def test_a_name_is_found_and_then_dialled_directly(hub, join, transport, socket_dir):
    listen = f"unix://{socket_dir}/s" if transport == "unix" else "127.0.0.1:0"
    join("model", listen)
    client = join("client", None, transport=transport_option(transport))
    assert client.call("model", "who") == "model"
    assert client.stats()["links"]["model"]["transport"] == transport
    hub.close()
    assert client.call("model", "who") == "model"


def test_only_wanted_names_are_dialled(join):
    join("model"), join("bystander")
    client = join("client")
    client.call("model", "who")
    assert set(client.stats()["links"]) == {"hub", "model"}


def test_a_call_waits_for_its_peer_to_join_and_to_listen(join):
    client = join("client", None)
    future = client.submit("model", "who")
    eventually(lambda: "no neighbour knows of it" in timeout_text(client, "model"))
    model = join("model", None)
    eventually(lambda: "'hub' knows 'model', but no address" in timeout_text(client, "model"))
    model.listen()
    assert future.result() == "model"


def test_a_peer_that_does_not_listen_is_asked_to_dial(join):
    join("actor", None)
    assert join("learner").call("actor", "who") == "actor"


def test_a_peer_is_found_again_at_a_new_address(join):
    client = join("client", None)
    for _ in range(3):
        with join("model"):
            assert client.call("model", "who") == "model"
        eventually(lambda: "model" not in client.stats()["links"])


def test_a_link_that_was_found_resumes_without_the_hub(hub, join, cleanup):
    model, gate = join("model", None), Gate()
    model.define("hold", gate.hold)
    relay = cleanup.enter_context(Relay(model.listen(advertise="unix:///nowhere")))
    model.listen(advertise=relay.address)
    client = join("client", None, transport="tcp")
    future = client.submit("model", "hold", 1)
    eventually(lambda: gate.started)
    hub.close()
    relay.cut()
    gate.open()
    assert future.result() == 1
    assert client.stats()["links"]["model"]["resumes"] == 1


def test_the_advertised_address_wins_and_errors_list_it(join, dead_address):
    address = dead_address()
    join("model", advertise=address)
    client = join("client", None)
    client.submit("model", "who")
    eventually(lambda: f"was found at {address}: connect: " in timeout_text(client, "model"))


@pytest.mark.parametrize(
    "advertise", ["localhost", " 127.0.0.1\n", "tcp://127.0.0.1", "localhost:0"]
)
def test_an_advertised_host_takes_the_bound_port(join, advertise):
    join("model", advertise=advertise)
    assert join("client", None).call("model", "who") == "model"


@pytest.mark.parametrize("advertise", ["", "udp://host:1", "host:99999", "two words"])
def test_a_bad_advertised_address_is_refused_before_anything_is_bound(hub, socket_dir, advertise):
    with pytest.raises(ValueError, match=r"advertise|bad address"):
        hub.listen(f"unix://{socket_dir}/s", advertise=advertise)
    hub.listen(f"unix://{socket_dir}/s")


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="needs IPv6")
@pytest.mark.parametrize("advertise", [None, "::1", "[::1]"])
def test_an_ipv6_address_is_passed_on(join, advertise):
    join("model", "[::1]:0", advertise)
    assert join("client", None, transport="tcp").call("model", "who") == "model"


def test_another_peer_at_the_advertised_address_is_not_linked(join, make_peer):
    join("model", advertise=make_peer("stranger").listen())
    client = join("client", None)
    client.submit("model", "who")
    eventually(lambda: "the peer there is 'stranger'" in timeout_text(client, "model"))
    assert set(client.stats()["links"]) == {"hub"}


def test_a_host_that_does_not_resolve_is_named(make_peer):
    client = make_peer()
    client.connect("a..b:1")  # The empty label is refused without asking any server.
    eventually(lambda: "cannot resolve 'a..b'" in timeout_text(client, "server"))


# Globs.


@pytest.fixture
def replicas(join):
    return [join(f"model-{index}") for index in range(3)]


@pytest.fixture
def models(join, replicas):
    client = join("client", None)
    client.call("model-*", "who")
    eventually(lambda: len({client.call("model-*", "who") for _ in range(3)}) == 3)
    return client.remote("model-*")


def test_equal_replicas_take_turns(join, models):
    join("other")
    counts = collections.Counter(models.who() for _ in range(300))
    assert counts == {"model-0": 100, "model-1": 100, "model-2": 100}


def test_a_busy_replica_is_passed_over(replicas, models, cleanup):
    gate = Gate()
    cleanup.callback(gate.open)
    for replica in replicas:
        replica.define("hold", lambda name=replica.name: gate.hold(name))
    for _ in range(2):
        models.hold.submit()
    eventually(lambda: len(gate.started) == 2)
    assert {models.who() for _ in range(20)} | set(gate.started) == {r.name for r in replicas}
    assert models.who() not in gate.started


def test_the_load_from_other_callers_counts(join, replicas, models, cleanup):
    gate = Gate()
    cleanup.callback(gate.open)
    replicas[0].define("hold", gate.hold)
    join("rival", None).submit("model-0", "hold")
    eventually(lambda: gate.started)
    assert collections.Counter(models.who() for _ in range(300))["model-0"] < 50


def test_replicas_are_followed_as_they_come_and_go(join, replicas, models):
    for replica in replicas[1:]:
        replica.close()
    eventually(lambda: len(models._peer.stats()["links"]) == 2)
    assert {models.who() for _ in range(10)} == {"model-0"}
    join("model-new")
    eventually(lambda: models.who() == "model-new")


def test_calls_wait_for_a_first_match_and_can_be_cancelled_meanwhile(join):
    client = join("client", None)
    futures = [client.submit("model-[0-9]", "who") for _ in range(5)]
    assert futures.pop().cancel()
    join("model-x")
    assert "a link to 'model-[0-9]'" in timeout_text(client, "model-[0-9]")
    model = join("model-7")
    assert results(futures) == ["model-7"] * 4
    assert model.stats()["functions"]["who"]["calls"] == 4


def test_a_call_that_was_handed_to_a_match_can_be_cancelled_and_lost(join, make_peer, cleanup):
    client, model, gate = join("client"), make_peer("model-1"), Gate()
    cleanup.callback(gate.open)
    running, queued = (client.submit("model-?", "hold", tag) for tag in range(2))
    model.define("hold", gate.hold)
    model.connect(client.listen())
    eventually(lambda: gate.started and model.stats()["functions"]["hold"]["queued"])
    assert queued.cancel()
    eventually(lambda: not model.stats()["functions"]["hold"]["queued"])
    model.close()
    assert "'model-1'" in str(running.exception(PROMPT))


def test_a_glob_leaves_out_the_caller(replicas):
    assert "model-0" not in {replicas[0].call("model-*", "who") for _ in range(10)}


def test_members_are_found_through_a_neighbour_and_followed(join):
    join("model-1"), join("bystander")
    first = join("model-0")
    client = join("model-client", None)
    assert client.members("model-*", at_least=2) == ["model-0", "model-1"]
    assert set(client.stats()["links"]) == {"hub", "model-0", "model-1"}
    first.close()
    eventually(lambda: client.members("model-*") == ["model-1"])
    join("model-0")
    eventually(lambda: "model-0" in client.stats()["links"])
    assert client.members("model-*", at_least=2) == ["model-0", "model-1"]


def test_members_takes_a_plain_name_and_that_peer_still_introduces_others(join):
    client = join("client", None)
    assert client.members("hub", at_least=1) == ["hub"]
    join("model")
    assert client.members("model", at_least=1) == ["model"]
    assert client.members("client") == []


def test_too_few_members_is_a_timeout_that_says_why(join):
    join("model-0"), join("model-1", None)
    client = join("client", None)
    assert client.members("model-*", at_least=1) == ["model-0"]

    def why():
        with pytest.raises(oxcart.Timeout, match=r"1 of 2 peers that match 'model-\*'") as raised:
            client.members("model-*", at_least=2, timeout=0.01)
        return str(raised.value)

    eventually(lambda: "'hub' knows 'model-1', but no address" in why())


def test_members_refuses_bad_input_and_a_closed_peer(hub):
    with pytest.raises(ValueError, match="1 to 255 bytes"):
        hub.members("")
    with pytest.raises(TypeError, match="glob"):
        hub.members(["model-*"])
    with pytest.raises(ValueError, match="at_least"):
        hub.members("model-*", at_least=-1)
    hub.close()
    with pytest.raises(oxcart.Error, match="is closed"):
        hub.members("model-*")


def test_all_calls_each_match_and_gives_each_its_own_outcome(join):
    caller = join("caller")
    for index in range(3):
        join(f"shard-{index}").define("divide", lambda x, index=index: x / index)
    caller.members("shard-*", at_least=3)
    futures = caller.remote("shard-*").divide.all(x=4)
    assert list(futures) == ["shard-0", "shard-1", "shard-2"]
    assert futures.pop("shard-0").exception().type_name == "ZeroDivisionError"
    assert [future.result() for future in futures.values()] == [4, 2]
    assert caller.remote("shard-2").divide.all(6)["shard-2"].result() == 3
    with pytest.raises(oxcart.Timeout, match="nobody"):
        caller.remote("nobody-*", timeout=0.01).divide.all(1)


def test_retries_reach_the_next_peer_of_a_name(join, cleanup):
    caller, doomed, gate = join("caller"), join("model"), Gate()
    cleanup.callback(gate.open)
    doomed.undefine("who")
    doomed.define("who", gate.hold)
    future = caller.remote("model", retries=1).who.submit()
    eventually(lambda: gate.started)
    doomed.close()
    join("model")
    assert future.result() == "model"
