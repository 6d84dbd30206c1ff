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
from motley.errors import MotleyError, RankFailed, SaidElsewhere
from motley.lifetime import say_at_once, stop_requests, under_torchrun
from motley.recipe.ranks import format_ranks

TICK = 0.5  # seconds
GRACE = 6 * TICK  # for all ranks to notice something, and for the first to say it
FAILURE, ROLL_CALL = "watch/failure", "watch/roll call"
SILENT, WAITING = "does not answer", "waits for other ranks"
LISTED = 12


class Watchdog:
    def __init__(self, launch_info: LaunchInfo, store: dist.Store, status: RankStatus, timeout: float) -> None:
        self.launch_info, self.store, self.status, self.timeout = launch_info, for_a_thread(store), status, timeout
        self.step = 0
        self.on_key: tuple[str, Callable[[], None]] | None = None  # what to call while this key is in the store
        self._idle: int | None = None  # in ticks, which stand still while the whole job is suspended
        self._main, self._ended, self._answered = threading.get_ident(), threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="motley-watch", daemon=True)
        self._thread.start()

    def note(self, action: object) -> None:
        """This rank has begun something, which must end within the timeout."""
        self._idle = 0
        self.status.write(f"step {self.step}, {action}")

    def stop(self) -> None:
        self._ended.set()
        self._thread.join(TICK)

    def blame(self, error: Exception) -> Exception:
        """What to raise for an error on this rank."""
        if self.launch_info.size > 1 and (isinstance(error, dist.DistError) or "gloo" in str(error)):
            with stop_requests(lambda: None):  # torchrun sends SIGTERM as soon as it misses a rank
                time.sleep(GRACE)  # a lost connection is mostly an effect, so its cause gets a start
        self.stop()
        if self.launch_info.size == 1 or self.launch_info.abort:
            return error
        if not isinstance(error, MotleyError):
            error = RankFailed(f"rank {self.launch_info.rank} failed:\n{''.join(traceback.format_exception(error))}")
        error.speaks = self._is_first()
        return error if error.speaks or isinstance(error, MotleyError) else SaidElsewhere("another rank has failed")

    def _is_first(self, key: str = FAILURE) -> bool:
        try:
            return self.store.add(key, 1) == 1
        except dist.DistError:
            return self.launch_info.local_rank == 0

    def _run(self) -> None:
        while not self._ended.wait(TICK):
            try:
                self._look()
            except dist.DistError:
                self._end("the machine of the first rank can no longer be reached")

    def _look(self) -> None:
        if (awaited := self.on_key) and self.store.check([awaited[0]]):
            awaited[1]()
        if not self.launch_info.abort and self.launch_info.size > 1:
            if self.store.check([FAILURE]):
                self._end(None)
            elif under_torchrun() and (dead := self.status.dead()):
                self._end(f"rank {dead[0]} died in {self.status.actions()[dead[0]]}")
        if self._idle is not None:
            self._idle += 1
        if (self._idle or 0) * TICK > self.timeout:
            self._idle = None
            if self.launch_info.size == 1:  # nobody waits for it
                say_at_once(f"warning: {self._report({0: self._answer()})}")
            elif self._is_first(ROLL_CALL):
                self._end(self._report(self._roll_call()))
        if not self._answered and self.launch_info.size > 1 and self.store.check([ROLL_CALL]):
            self._answered = True
            self.store.set(f"{ROLL_CALL}/{self.launch_info.rank}", self._answer())

    def _answer(self) -> str:
        """Where this rank is, and the actions of all on its machine."""
        frame = traceback.extract_stack(sys._current_frames().get(self._main))[-1]
        file = Path(frame.filename)
        waits = "distributed" in file.parts or file.name == "groups.py" or frame.name == "synchronize"
        return json.dumps([WAITING if waits else f"is in {frame.name} ({file}:{frame.lineno})", self.status.actions()])

    def _roll_call(self) -> dict[int, str]:
        self.store.set(f"{ROLL_CALL}/{self.launch_info.rank}", self._answer())
        time.sleep(GRACE)
        keys = {rank: f"{ROLL_CALL}/{rank}" for rank in range(self.launch_info.size)}
        return {rank: self.store.get(key).decode() for rank, key in keys.items() if self.store.check([key])}

    def _report(self, answers: dict[int, str]) -> str:
        places, actions, alike = {}, dict[str, str](), defaultdict(list)
        for rank, answer in answers.items():
            places[rank], seen = json.loads(answer)
            actions |= seen
        for rank in range(self.launch_info.size):
            alike[places.get(rank, SILENT), actions.get(str(rank), "an unknown action")].append(rank)
        groups = sorted(alike.items(), key=lambda item: (item[0][0] != SILENT, item[0][0] == WAITING, len(item[1])))
        lines = [f"  rank {format_ranks(ranks)}: {action}; {place}" for (place, action), ranks in groups[:LISTED]]
        return "\n".join([f"no progress for {self.timeout:g} s (train.timeout). The likeliest cause first:", *lines])

    def _end(self, cause: str | None) -> None:
        """The main thread may be stuck in a collective, so it is not asked."""
        if self._ended.is_set():
            return
        if self.launch_info.abort:
            self.launch_info.abort(RankFailed(cause))
            return
        if cause and self._is_first():
            say_at_once(f"error: {cause}")
        elif self._ended.wait(GRACE):
            return
        os._exit(1)
