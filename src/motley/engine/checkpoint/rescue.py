"""Saving the last finished step after a rank has failed, while the other ranks may be stuck in a collective.

No rank can update its weights without the failed one, which never joins the next all-reduce. So all weights stay those
of the last step that it finished, and a thread of each rank can write them. The threads meet in the job's store.

On a GPU that can fail: a rank that allocates memory behind a stuck collective holds a lock of CUDA's driver, which
keeps its other threads from the device. Then nothing is saved, and the newest checkpoint stands.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from motley.engine.checkpoint.saver import Saver
from motley.engine.runtime.launch_info import for_a_thread
from motley.engine.runtime.world import World

REQUESTED, JOINED = "rescue/step", "rescue/joined"
POLL = 0.05  # seconds
JOIN_WITHIN = 10  # seconds, after which some rank is taken for dead or stuck, and nothing is saved


class Rescue:
    """All ranks make one. While it is open as a context, a rank answers the others' requests."""

    def __init__(self, saver: Saver, world: World) -> None:
        self.saver, self.world, self.store = saver, world, for_a_thread(world.store)
        self._once = threading.Lock()
        self._ended = threading.Event()

    def __enter__(self) -> "Rescue":
        self.world.watchdog.on_key = REQUESTED, self._start
        return self

    def __exit__(self, *_: object) -> None:
        self.world.watchdog.on_key = None

    def request(self) -> None:
        """Called by the rank that failed. Returns when the step is saved or cannot be, and raises nothing itself."""
        if not self.saver.finished.updates:
            return
        with suppress(Exception):
            self.store.compare_set(REQUESTED, "", str(self.saver.finished.step))
            self._start()
            self._ended.wait(self.world.watchdog.timeout + JOIN_WITHIN)

    def _start(self) -> None:
        if self._once.acquire(blocking=False):
            threading.Thread(target=self._save, name="motley-rescue", daemon=True).start()

    def _save(self) -> None:
        with suppress(Exception):  # the failure that led here is the one to report
            step, deadline = int(self.store.get(REQUESTED)), time.monotonic() + JOIN_WITHIN
            self._wait_until(lambda: self.saver.finished.step == step, deadline)
            self.saver.reach_device()
            self.store.add(JOINED, 1)
            self._wait_until(lambda: self.store.add(JOINED, 0) == self.world.everyone.size, deadline)
            self.saver.save_and_wait()
        self._ended.set()

    @staticmethod
    def _wait_until(condition: Callable[[], bool], deadline: float) -> None:
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(POLL)
