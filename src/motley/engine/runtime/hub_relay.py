"""Under torchrun, the first rank asks the hub, and posts its answers in the job's store."""

import json
import time
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import torch.distributed as dist

from motley.engine.runtime.launch_info import LaunchInfo, open_store
from motley.errors import MotleyError
from motley.hub import Fetch

TIMEOUT = timedelta(minutes=30)  # for all ranks to start
POLL = 0.5  # seconds


class HubRelay:
    """Keep it until the ranks have joined: without torchrun's own store, the first rank's serves the others."""

    def __init__(self, launch_info: LaunchInfo) -> None:
        self._launch_info = launch_info

    @cached_property
    def _store(self) -> dist.Store:
        return open_store(self._launch_info, TIMEOUT)

    def __call__(self, name: str, fetch: Fetch) -> list[Path]:
        store, key = self._store, f"hub/{name}"
        if self._launch_info.rank == 0 and not store.check([key]):
            try:
                store.set(key, json.dumps({"files": list(map(str, fetch()))}))
            except MotleyError as error:
                store.set(key, json.dumps({"error": str(error)}))
        while not store.check([key]):  # a download may outlast any timeout
            time.sleep(POLL)
        posted = json.loads(store.get(key))
        if "error" in posted:
            raise MotleyError(posted["error"])
        return list(map(Path, posted["files"]))
