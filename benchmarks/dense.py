"""One `motley train` on the DENSE workload, and then any of its peers, also those slower than `speed.py`'s."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from files import PEERS, STEPS, WORKLOADS
from whole_run import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of Motley's recipe")
    parser.add_argument("--peer", nargs="*", default=["compiled"], help="those of peers/dense.py")
    parser.add_argument("--photos", action="store_true", help="larger photographs in place of noise of the right size")
    parser.add_argument("--steps", type=int, default=STEPS, help="Motley's")
    args = parser.parse_args()
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    with tempfile.TemporaryDirectory() as folder:
        recipe = WORKLOADS["dense"].write(Path(folder), args.steps, args.photos)
        figures = measure(recipe, Path(folder) / "run", args.overrides)
    print(json.dumps({"trainer": "motley", "overrides": args.overrides, "photos": args.photos, **figures}), flush=True)
    for peer in args.peer:
        subprocess.run([sys.executable, "dense.py", "--peer", peer], cwd=PEERS, check=True)


if __name__ == "__main__":
    main()
