"""The workers of an EnvPool."""

import pickle
from typing import Any, NoReturn

from oxcart import _core
from oxcart._envs.batch import Batch
from oxcart._envs.host import EnvHost
from oxcart._envs.plan import Description, Layout
from oxcart._envs.steppers import make_stepper
from oxcart._envs.worker_loop import WorkerLoop


class _Worker(WorkerLoop):
    """Each slot holds one env. A command with no note is a step."""

    def __init__(self, host: EnvHost) -> None:
        super().__init__(host.channel)
        self._host = host
        self._plain_steps: _core.PlainSteps | None = None
        if host.setup.layout:
            self.use_layout(0, host.setup.layout)

    def describe(self, index: int) -> Description:
        return self._host.describe(index)

    def use_layout(self, _: int, layout: Layout) -> None:
        batch = Batch(layout.spaces, layout.starts[-1], self._channel)
        self._stepper: Any = make_stepper(self._host, layout, batch)
        self._plain_steps = self._stepper.plain_steps(drops_infos=False)

    def __getattr__(self, command: str) -> Any:
        """The other commands are the stepper's."""
        return getattr(vars(self)["_stepper"], command)

    def _next_command(self) -> tuple[int, bytes]:
        """Carries out plain steps until another command comes, and returns that."""
        while True:
            if self._plain_steps:
                index, note, stepped = self._plain_steps.serve()
            else:
                (index, note), stepped = self._channel.next(), None
            if note:
                return index, note
            stepper = self._stepper
            self._answer(stepper.finish(index, *stepped) if stepped else stepper.step(index, {}))

    def _close_env(self, index: int) -> bytes:
        return self._host.close(index)


def run_worker(channel_fd: int, pickled_setup: bytes) -> NoReturn:
    _Worker(EnvHost(channel_fd, pickle.loads(pickled_setup))).serve()
