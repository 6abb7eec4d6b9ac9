"""Rpcs and polled groups of the moolib layer."""

from oxcart import moolib
from support.waiting import PATIENCE, eventually


def new_address():
    return f"ipc://{moolib.create_uid()}"


def make_rpc(name=None, *, listen=None, connect=None):
    rpc = moolib.Rpc()
    rpc.set_timeout(PATIENCE)
    if name is not None:
        rpc.set_name(name)
    if listen:
        rpc.listen(listen)
    if connect:
        rpc.connect(connect)
    return rpc


def linked_pair():
    address = new_address()
    return make_rpc("host", listen=address), make_rpc("client", connect=address)


class Cluster:
    """A broker and members, all polled by the test's thread. Only a test's choice evicts anyone."""

    def __init__(self, broker_name="broker"):
        self.address = new_address()
        self.broker = moolib.Broker(make_rpc(broker_name, listen=self.address))
        self.rpcs, self.groups, self.others = {}, {}, []

    def join(self, name, order=0):
        self.rpcs[name] = make_rpc(name, connect=self.address)
        group = self.groups[name] = moolib.Group(self.rpcs[name], "all")
        group.set_timeout(10 * PATIENCE)
        group.set_sort_order(order)
        return group

    def update(self):
        for each in (self.broker, *self.groups.values(), *self.others):
            each.update()

    def poll_until(self, condition):
        eventually(lambda: self.update() or condition())

    def settle(self):
        """Until all are in one epoch."""

        def is_settled():
            views = {(group.sync_id(), len(group.members())) for group in self.groups.values()}
            return len(views) == 1 and views.pop()[1] == len(self.groups)

        self.poll_until(is_settled)
