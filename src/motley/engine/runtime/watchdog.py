"""A thread on each rank that ends the job when any rank hangs, fails or dies, and has the first cause told once.

Motley's own launcher learns of failures and deaths itself. Under any other, they are posted in the job's store.
"""

import json
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from motley.engine.runtime.launch_info import LaunchInfo, for_a_thread
from motley.engine.runtime.rank_status import RankStatus
from motley.errors import MotleyError, RankFailed, ReportedElsewhere
from motley.lifetime import print_unbuffered, stop_requests, under_torchrun
from motley.recipe.ranks import format_ranks

TICK = 0.5  # seconds
GRACE = 6 * TICK  # for all ranks to notice something, and for the first to say it
LISTED_GROUPS = 12  # of ranks, in the report of a hang

# Counters in the job's store. The rank that raises one to 1 reports the failure, or asks all ranks where they are.
FAILURE = "watch/failure"
ROLL_CALL = "watch/roll call"

# Where a rank is, if it is in no function worth naming.
SILENT = "does not answer"
WAITING = "waits for other ranks"


class Watchdog:
    """One rank's watch over the job. Its thread starts at once, and runs until `stop`."""

    def __init__(self, launch_info: LaunchInfo, store: dist.Store, status: RankStatus, timeout: float) -> None:
        self.launch_info = launch_info
        self.store = for_a_thread(store)
        self.status = status
        self.timeout = timeout
        self.step = 0
        self.on_key: tuple[str, Callable[[], None]] | None = None  # what to call while this key is in the store
        # Since the last action began, or None while none is timed. Ticks stand still while the job is suspended.
        self._idle_ticks: int | None = None
        self._has_answered = False
        self._main_thread = threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="motley-watch", daemon=True)
        self._thread.start()

    def note(self, action: object) -> None:
        """This rank has begun something, which must end within the timeout."""
        self._idle_ticks = 0
        self.status.write(f"step {self.step}, {action}")

    def pause(self) -> None:
        """What this rank does until its next `note` may take any time."""
        self._idle_ticks = None

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(TICK)

    def blame(self, error: Exception) -> Exception:
        """What to raise for an error on this rank, so that only the job's first failure is printed."""
        is_lost_connection = isinstance(error, dist.DistError) or "gloo" in str(error)
        if self.launch_info.size > 1 and is_lost_connection:
            with stop_requests(lambda: None):  # torchrun sends SIGTERM as soon as it misses a rank
                time.sleep(GRACE)  # a lost connection is mostly an effect, so its cause gets a start
        self.stop()
        if not self._reports_through_store():
            return error
        if not isinstance(error, MotleyError):
            error = RankFailed(f"rank {self.launch_info.rank} failed:\n{''.join(traceback.format_exception(error))}")
        error.is_reporter = self._is_first(FAILURE)
        return (
            error
            if error.is_reporter or isinstance(error, MotleyError)
            else ReportedElsewhere("another rank has failed")
        )

    def _reports_through_store(self) -> bool:
        """Whether there are other ranks, and no launcher of Motley's that would tell them of a failure."""
        return self.launch_info.size > 1 and not self.launch_info.abort

    def _is_first(self, counter: str) -> bool:
        """Whether this rank is the first to raise the counter. Without a store, each machine's first rank is."""
        try:
            return self.store.add(counter, 1) == 1
        except dist.DistError:
            return self.launch_info.local_rank == 0

    def _run(self) -> None:
        while not self._stopped.wait(TICK):
            try:
                self._check_awaited_key()
                self._check_other_ranks()
                self._check_progress()
                self._answer_roll_call()
            except dist.DistError:
                self._end_job("the machine of the first rank can no longer be reached")

    def _check_awaited_key(self) -> None:
        awaited = self.on_key  # read once, since the main thread may clear it
        if awaited:
            key, callback = awaited
            if self.store.check([key]):
                callback()

    def _check_other_ranks(self) -> None:
        if not self._reports_through_store():
            return
        if self.store.check([FAILURE]):
            self._end_job(cause=None)
        elif under_torchrun() and (dead := self.status.dead()):
            self._end_job(f"rank {dead[0]} died in {self.status.actions()[dead[0]]}")

    def _check_progress(self) -> None:
        if self._idle_ticks is None:
            return
        self._idle_ticks += 1
        if self._idle_ticks * TICK <= self.timeout:
            return
        self._idle_ticks = None
        if self.launch_info.size == 1:  # nobody waits for it
            print_unbuffered(f"warning: {self._hang_report({0: self._whereabouts()})}")
        elif self._is_first(ROLL_CALL):
            self._end_job(self._hang_report(self._hold_roll_call()))

    def _answer_roll_call(self) -> None:
        if not self._has_answered and self.launch_info.size > 1 and self.store.check([ROLL_CALL]):
            self._has_answered = True
            self.store.set(f"{ROLL_CALL}/{self.launch_info.rank}", self._whereabouts())

    def _hold_roll_call(self) -> dict[int, str]:
        """The `_whereabouts` of each rank that answers in time."""
        self.store.set(f"{ROLL_CALL}/{self.launch_info.rank}", self._whereabouts())
        time.sleep(GRACE)
        keys = {rank: f"{ROLL_CALL}/{rank}" for rank in range(self.launch_info.size)}
        return {rank: self.store.get(key).decode() for rank, key in keys.items() if self.store.check([key])}

    def _whereabouts(self) -> str:
        """As JSON: where this rank's main thread is, and the actions of all ranks on its machine."""
        frame = traceback.extract_stack(sys._current_frames().get(self._main_thread))[-1]
        file = Path(frame.filename)
        is_waiting = "distributed" in file.parts or file.name == "groups.py" or frame.name == "synchronize"
        place = WAITING if is_waiting else f"is in {frame.name} ({file}:{frame.lineno})"
        return json.dumps([place, self.status.actions()])

    def _hang_report(self, answers: dict[int, str]) -> str:
        """A line for each group of ranks that are at the same place in the same action."""
        places: dict[int, str] = {}
        actions: dict[str, str] = {}  # JSON has turned the ranks into text
        for rank, answer in answers.items():
            places[rank], actions_on_machine = json.loads(answer)
            actions |= actions_on_machine

        groups: dict[tuple[str, str], list[int]] = defaultdict(list)
        for rank in range(self.launch_info.size):
            place = places.get(rank, SILENT)
            action = actions.get(str(rank), "an unknown action")
            groups[place, action].append(rank)

        def likeliest_cause_first(group: tuple[str, str]) -> tuple[bool, bool, int]:
            """Silent ranks, then busy ones, then those that wait; and small groups before large."""
            place, _ = group
            return place != SILENT, place == WAITING, len(groups[group])

        lines = [f"no progress for {self.timeout:g} s (train.timeout). The likeliest cause first:"]
        for place, action in sorted(groups, key=likeliest_cause_first)[:LISTED_GROUPS]:
            lines.append(f"  rank {format_ranks(groups[place, action])}: {action}; {place}")
        return "\n".join(lines)

    def _end_job(self, cause: str | None) -> None:
        """Ends this process without asking the main thread, which may be stuck in a collective.

        There is no `cause` if another rank has told it.
        """
        if self._stopped.is_set():
            return
        if self.launch_info.abort:
            self.launch_info.abort(RankFailed(cause))
            return
        if cause and self._is_first(FAILURE):
            print_unbuffered(f"error: {cause}")
        elif self._stopped.wait(GRACE):  # the main thread has met the failure too, and ends the process itself
            return
        os._exit(1)
