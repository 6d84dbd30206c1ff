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

# Keys in the job's store: the step that a failed rank asks to have saved, and how many ranks are ready to save it.
REQUESTED = "rescue/step"
JOINED = "rescue/joined"
POLL = 0.05  # seconds
JOIN_WITHIN = 10  # seconds, after which some rank is taken for dead or stuck, and nothing is saved


class Rescue:
    """The emergency checkpoint. All ranks make one, and answer each other's requests while it is open as a context."""

    def __init__(self, saver: Saver, world: World) -> None:
        self.saver = saver
        self.world = world
        self.store = for_a_thread(world.store)
        self._started = threading.Lock()  # taken for good by the first thread that starts the save
        self._ended = threading.Event()

    def __enter__(self) -> "Rescue":
        self.world.watchdog.on_key = (REQUESTED, self._start)
        return self

    def __exit__(self, *_: object) -> None:
        self.world.watchdog.on_key = None

    def request(self) -> None:
        """Called by the rank that failed. Returns when the step is saved or cannot be, and raises nothing itself."""
        if not self.saver.finished.updates:
            return
        with suppress(Exception):
            self.store.compare_set(REQUESTED, "", str(self.saver.finished.step))  # the first request stands
            self._start()
            self._ended.wait(self.world.watchdog.timeout + JOIN_WITHIN)

    def _start(self) -> None:
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._save, name="motley-rescue", daemon=True).start()

    def _save(self) -> None:
        with suppress(Exception):  # the failure that led here is the one to report
            step = int(self.store.get(REQUESTED))
            deadline = time.monotonic() + JOIN_WITHIN
            _wait_until(lambda: self.saver.finished.step == step, deadline)
            self.saver.wait_for_device()
            self.store.add(JOINED, 1)
            _wait_until(self._all_have_joined, deadline)
            self.saver.save_and_wait()
        self._ended.set()

    def _all_have_joined(self) -> bool:
        return self.store.add(JOINED, 0) == self.world.everyone.size  # adding 0 reads a counter


def _wait_until(condition: Callable[[], bool], deadline: float) -> None:
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(POLL)
