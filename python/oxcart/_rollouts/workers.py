"""A rollout's side of its workers: it sends commands, and resends those that a death has cost."""

import pickle
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from gymnasium.vector import AutoresetMode

from oxcart._envs.closing import GRACE
from oxcart._envs.plan import Layout, Plan, launcher
from oxcart._envs.worker_set import Command, Failures, WorkerSet
from oxcart._errors import EnvError
from oxcart._logs import logger
from oxcart._rollouts.terms import CLOSING, ENV, PROGRESS, Terms, WorkerSetup
from oxcart._rollouts.worker import Restarts, run_worker


class Workers:
    """Each worker has the same number of slots, which follow one another."""

    def __init__(self, plan: Plan, terms: Terms) -> None:
        self.terms, self._plan = terms, plan
        self._each = len(terms.slots) // plan.workers
        self._shares = [
            terms.slots[at : at + self._each] for at in range(0, len(terms.slots), self._each)
        ]
        this = weakref.proxy(self)  # A cycle would hold on to the shared memory.
        self._set = WorkerSet(
            launcher(run_worker, with_torch=terms.policy is not None),
            len(terms.slots),
            plan.workers,
            plan.step_timeout,
            [max(map(len, share)) for share in self._shares],
            lambda slot: plan.name(this._env_at(slot)),
            "Rollout",
        )
        self.lock, self.is_closed = self._set.lock, False
        self._counters: Any = None
        self._describing: dict[int, int] = {}  # By slot, the env, until there are counters.
        self._sent: dict[int, bytes] = {}  # By slot, the commands in flight, in the order sent.
        self._resent: dict[int, tuple[bytes, int]] = {}  # By slot, the last such, and its progress.

    def start(self, seed: int | None) -> None:
        """Makes the envs and the shared memory, and resets the envs."""
        envs = [sorted({env for slot in share for env in slot}) for share in self._shares]
        setups = self._plan.setups(envs, AutoresetMode.NEXT_STEP)
        self._set.setups = [WorkerSetup(setup, self.terms) for setup in setups]
        firsts = range(0, len(self.terms.slots), self._each)
        descriptions = {}
        for turn in range(max(map(len, envs))):
            asked = {
                slot: own[turn] for slot, own in zip(firsts, envs, strict=True) if turn < len(own)
            }
            self._describing = asked
            answers = self._ask(asked, lambda slot: ("describe", self._describing[slot]))
            descriptions.update({asked[slot]: answer for slot, answer in answers.items()})
        self.layout = layout = Layout.of(descriptions)
        self.batch = self.terms.batch(layout, self._set.channel)
        self.batch.refuse_loose_leaves("a Rollout")
        self._counters = self.batch.counters
        self._counters[:, ENV] = [slot.start for slot in self.terms.slots]
        self._ask(firsts, lambda _: ("use_layout", layout))
        distinct = {slot: at for at, slot in enumerate(self.terms.slots) if slot}
        self._ask(distinct.values(), lambda _: ("reset", seed))
        self._set.setups = [
            WorkerSetup(each._replace(layout=layout), self.terms) for each in setups
        ]

    def send(self, slots: list[int], command: Command) -> None:
        self._recover({})
        note = pickle.dumps(command, pickle.HIGHEST_PROTOCOL)
        for slot in slots:
            self._sent[slot] = note
            self._counters[slot, PROGRESS] = 0
        self._set.send_notes(slots, [note] * len(slots))

    def wait(self, slots: list[int]) -> dict[int, Any]:
        """Returns the answers that are not None."""
        channel, wanted = self._set.channel, set(slots)
        while missing := len(wanted.difference(answered := channel.answered())):
            self._recover(self._set.wait(len(answered) + missing))
        for slot in slots:
            del self._sent[slot]
            self._resent.pop(slot, None)
        return self._set.take(slots)

    def log(self, restarts: Restarts) -> None:
        for env, failure in restarts:
            logger.warning("restarting %s, since it %s", self._plan.name(env), failure)

    def check_open(self) -> None:
        self._set.check_open()

    def close(self, is_finalizer: bool) -> None:
        self.is_closed = True
        self._set.refuse_use(is_finalizer)  # First, so that nobody takes an unroll that is cut off.
        if self._counters is not None and self._set.is_own():
            self._counters[:, CLOSING] = 1
        self._set.close(GRACE)

    def _ask(self, slots: Iterable[int], command: Callable[[int], Command]) -> dict[int, Any]:
        asked = list(slots)
        self._set.send(asked, list(map(command, asked)))
        if failures := self._set.wait(len(asked)) or self._set.lost:
            raise self._naming_its_env(failures[min(failures)])
        return self._set.take(asked)

    def _recover(self, failures: Failures) -> None:
        """A worker restarts the envs that raise, so what it reports as a failure is final."""
        lost = self._set.lost
        if not failures and not lost:
            return
        for slot, error in sorted((lost | failures).items()):
            attempt = self._sent.get(slot, b""), int(self._counters[slot, PROGRESS])
            is_again = slot == error.index and self._resent.get(slot) == attempt
            if slot not in lost or not self.terms.restart or is_again:
                raise self._naming_its_env(error)
            if slot in failures:
                self._resent[slot] = attempt
        for error in {id(error): error for error in lost.values()}.values():
            logger.warning("restarting the envs of a worker, since %s", error)
        lost.clear()
        slots = [slot for slot in self._sent if slot in failures]
        self._set.send_notes(slots, [self._sent[slot] for slot in slots])

    def _env_at(self, slot: int) -> int:
        if self._counters is None:
            return self._describing.get(slot, self.terms.slots[slot].start)
        return int(self._counters[slot, ENV])

    def _naming_its_env(self, error: EnvError) -> EnvError:
        return type(error)(str(error), index=self._env_at(error.index))
