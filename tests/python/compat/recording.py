"""Records the frames between two peers, and plays one side back to a live peer."""

import lzma
import socket
import struct
import threading
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

HOST, GUEST = 0, 1
REQUEST, REPLY, ERROR, CANCEL, ACK, GOODBYE, LONG_REQUEST, LONG_REPLY, PIECE = range(1, 10)
NOTICE, FUNCTIONS, ASK, GRANT, RECALL, RELEASE, ITEM, LONG_ITEM, ITEMS_READ = range(11, 20)
SHORT_KINDS = {LONG_REQUEST: REQUEST, LONG_REPLY: REPLY, LONG_ITEM: ITEM}
NO_SLOT = 0xFFFF
HEADER = struct.Struct("<BBHIQQQQQiI")


@dataclass
class Frame:
    kind: int
    name_size: int
    slot: int
    blocks: int
    schema_size: int
    body_size: int
    acknowledged: int
    call: int
    time_left: int
    priority: int
    load: int
    name: bytes
    content: bytes

    @classmethod
    def read(cls, stream):
        frame = cls(*HEADER.unpack(read_exactly(stream, HEADER.size)), b"", b"")
        frame.name = read_exactly(stream, frame.name_size)
        if frame.kind not in SHORT_KINDS:
            frame.content = read_exactly(stream, frame.head_size())
            frame.content += read_exactly(stream, frame.block_bytes())
        return frame

    def head_size(self):
        return self.schema_size + 16 * self.blocks + self.body_size

    def block_bytes(self):
        table = self.content[self.schema_size : self.schema_size + 16 * self.blocks]
        return sum(size for size, _ in struct.iter_unpack("<QQ", table))

    def subject(self):
        """Frames with the same subject come in the order that was recorded."""
        if self.kind in (REPLY, ERROR, ITEM):
            return self.call
        return self.kind, self.name

    def __bytes__(self):
        *header, name, content = vars(self).values()
        return HEADER.pack(*header) + name + content


class Messages:
    """Makes whole messages of one direction's frames, each with its schema."""

    def __init__(self):
        self._schemas, self._transfers = {}, {}

    def add(self, frame):
        if frame.kind in SHORT_KINDS:
            self._transfers[frame.slot] = replace(frame, kind=SHORT_KINDS[frame.kind])
        elif frame.kind == PIECE:
            whole = self._transfers[frame.slot]
            whole.content += frame.content
            if len(whole.content) == whole.head_size() + whole.block_bytes():
                return whole
        elif frame.kind in (REQUEST, REPLY, ITEM) and frame.slot != NO_SLOT:
            if frame.schema_size:
                self._schemas[frame.slot] = frame.content[: frame.schema_size]
            return replace(
                frame, content=self._schemas[frame.slot] + frame.content[frame.schema_size :]
            )
        elif frame.kind in (REQUEST, REPLY, ERROR, ITEM, ASK, GRANT, ITEMS_READ):
            return frame
        return None


def path_of(name):
    return Path(__file__).parent / f"{name}.xz"


def read_exactly(stream, size):
    if len(data := stream.read(size)) < size:
        raise EOFError("the other peer has hung up")
    return data


def read_record(stream):
    header = read_exactly(stream, 8)
    return header + read_exactly(stream, int.from_bytes(header[6:], "little"))


def connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)))


class Recorder:
    """A relay for one connection to the host. Its file has each side's hello and accept, and then
    the frames in the order seen, each after a byte that says whose it is."""

    def __init__(self, target):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._records, self._frames = ([], []), []
        threading.Thread(target=self._join, args=(target,), daemon=True).start()

    def save(self, name):
        parts = [*self._records[HOST], *self._records[GUEST], *self._frames]
        path_of(name).parent.mkdir(exist_ok=True)
        path_of(name).write_bytes(lzma.compress(b"".join(parts)))

    def _join(self, target):
        guest, host = self._listener.accept()[0], connect(target)
        threading.Thread(target=self._carry, args=(HOST, host, guest), daemon=True).start()
        self._carry(GUEST, guest, host)

    def _carry(self, side, source, sink):
        stream = source.makefile("rb")
        for _ in ("hello", "accept"):
            self._records[side].append(read_record(stream))
            sink.sendall(self._records[side][-1])
        with suppress(EOFError, OSError):
            while True:
                frame = bytes(Frame.read(stream))
                self._frames.append(bytes([side]) + frame)
                sink.sendall(frame)


class Player:
    """Says what `side` said, each frame once the live peer has sent the messages that preceded it.

    `pairs` gets each recorded message of the other side, with the live one that stood for it.
    """

    def __init__(self, name, side, address, patience):
        with lzma.open(path_of(name)) as file:
            records = [(read_record(file), read_record(file)) for _ in (HOST, GUEST)]
            self._frames = [
                (whose[0], Frame.read(file)) for whose in iter(lambda: file.read(1), b"")
            ]
        self.pairs = []
        self._side = side
        self._live = Messages()
        self._position = 0
        self._arrived = defaultdict(deque)  # By their subject.
        self._calls = {}  # The live peer's call ids, by the recorded ones.
        self._random_ids = {}  # Likewise.

        self._socket = connect(address)
        self._socket.settimeout(patience)
        self._stream = self._socket.makefile("rb")
        hello, accept = records[side]
        read_record(self._stream)
        # The lower instance leads, and only a leader's accept does not depend on the other's.
        self._socket.sendall(hello[:16] + (1).to_bytes(8, "little") + hello[24:] + accept)
        assert read_record(self._stream) == accept

    def play(self):
        recorded = Messages()
        # A poll that was cancelled may never be sent, if the live peer is done before then.
        cancelled = {
            frame.call
            for side, frame in self._frames
            if side != self._side and frame.kind == CANCEL
        }
        answered = set()
        for side, frame in self._frames:
            if frame.kind in (REPLY, ERROR):
                answered.add(frame.call)
            # A caller owes no report of items once it has the answer.
            if frame.call in cancelled or (frame.kind == ITEMS_READ and frame.call in answered):
                continue
            if side != self._side:
                if message := recorded.add(frame):
                    self._expect(message)
            elif frame.kind != NOTICE:  # Their addresses may be another program's by now.
                self._send(frame)

    def close(self):
        self._stream.close()
        self._socket.close()

    def _send(self, frame):
        frame = replace(frame, acknowledged=self._position)
        if frame.kind in (REPLY, ERROR, LONG_REPLY, ITEM, LONG_ITEM):
            frame.call = self._calls[frame.call]
        for recorded, live in self._random_ids.items():
            frame.content = frame.content.replace(recorded, live)
        self._socket.sendall(bytes(frame))

    def _expect(self, recorded):
        arrived = self._arrived[recorded.subject()]
        acks = 0
        while not arrived:
            frame = Frame.read(self._stream)
            self._position += len(bytes(frame))
            assert frame.kind != GOODBYE, frame.content
            if frame.kind == ACK:
                acks += 1
                assert acks < 20, f"only heartbeats came, in place of {recorded}"
                self._send(frame)
            elif message := self._live.add(frame):
                self._arrived[message.subject()].append(message)
        live = arrived.popleft()
        self.pairs.append((recorded, live))
        if recorded.kind == REQUEST:
            self._calls[recorded.call] = live.call
        if recorded.slot == NO_SLOT and not recorded.schema_size:  # A record, and not a tree
            self._learn_random_ids(recorded.content, live.content)

    def _learn_random_ids(self, recorded, live):
        """Members, views and topics have random `u64`s, which the other side repeats."""
        start = 0
        while start + 8 <= min(len(recorded), len(live)) and recorded != live:
            old, new = recorded[start : start + 8], live[start : start + 8]
            if old[0] != new[0] and sum(a != b for a, b in zip(old, new, strict=True)) >= 5:
                size = max(index for index in range(8) if old[index] != new[index]) + 1
                self._random_ids[old[:size]] = new[:size]
                start += size
            else:
                start += 1
