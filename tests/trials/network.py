"""Hosts on a bridge, each in a network namespace, and the faults between them.

The namespaces have no names and no way out, and vanish with this process and its children.
Loss is made with nftables, which more kernels have than netem.
"""

import json
import os
import re
import subprocess
from contextlib import contextmanager

from harness import Failure, libc

_CLONE_NEWNET = 0x40000000


def _run(command, script=None):
    done = subprocess.run(command.split(), input=script, capture_output=True, text=True)
    if done.returncode != 0:
        raise Failure(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


def _enter_new_namespace():
    try:
        libc("unshare", _CLONE_NEWNET)
    except PermissionError as error:
        raise Failure(f"{error}; run this under `unshare --map-root-user`") from None
    _run("ip link set lo up")
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


class Network:
    """Moves this process, for good, to the namespace of the bridge."""

    def __init__(self):
        self._hosts = {}
        self._switch = _enter_new_namespace()
        _run("ip link add name switch up type bridge")
        self._nft("add table bridge trial")
        for chain in ("firewall", "faults"):
            self._nft(f"add chain bridge trial {chain} {{ type filter hook forward priority 0; }}")

    def add_host(self, name, *addresses):
        self._hosts[name] = _enter_new_namespace()
        libc("setns", self._switch, _CLONE_NEWNET)
        namespace = f"/proc/{os.getpid()}/fd/{self._hosts[name]}"
        _run(f"ip link add name {name} type veth peer name eth0 netns {namespace}")
        _run(f"ip link set dev {name} master switch up")
        with self.on(name):
            # By default a packet here is 64 KiB, and loss would seldom fall inside a message.
            _run("ip link set dev eth0 gso_max_segs 8 up")
            for address in addresses:
                _run(f"ip address add {address}/24 dev eth0")

    @contextmanager
    def on(self, host):
        """Processes that are started within this belong to `host`."""
        libc("setns", self._hosts[host], _CLONE_NEWNET)
        try:
            yield
        finally:
            libc("setns", self._switch, _CLONE_NEWNET)

    def limit(self, host, megabits):
        """Sets how much `host` can send each second."""
        with self.on(host):
            _run(f"tc qdisc replace dev eth0 root tbf rate {megabits}mbit burst 256kb latency 50ms")

    def bytes_from(self, address, host):
        """What the open TCP connections of `host` have received from `address`."""
        with self.on(host):
            listing = _run(f"ss --tcp --info --numeric dst {address}")
        return sum(map(int, re.findall(r"bytes_received:(\d+)", listing)))

    def block(self, address, port):
        self._nft(f"add rule bridge trial firewall ip daddr {address} tcp dport {port} drop")

    def drop(self, host, percent=100):
        """Drops that share of the packets to and from `host`, until `heal`."""
        share = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        for side in ("iifname", "oifname"):
            self._nft(f'add rule bridge trial faults {side} "{host}" {share} counter drop')

    def isolate(self, host, but):
        """Drops the packets between `host` and all hosts but one, until `heal`."""
        for near, far in (("iifname", "oifname"), ("oifname", "iifname")):
            self._nft(f'add rule bridge trial faults {near} "{host}" {far} != "{but}" drop')

    def heal(self):
        """Returns how many packets were dropped."""
        listing = json.loads(_run("nft --json list chain bridge trial faults"))["nftables"]
        self._nft("flush chain bridge trial faults")
        steps = [step for item in listing for step in item.get("rule", {}).get("expr", [])]
        return sum(step["counter"]["packets"] for step in steps if "counter" in step)

    def reset(self, host):
        """Aborts the TCP connections of `host`, and returns how many there were."""
        with self.on(host):
            return len(_run("ss --kill --tcp --numeric --no-header state established").splitlines())

    def _nft(self, script):
        _run("nft --file -", script)
