"""Motley's Mamba-2 scan on the SSD workload, with the clocks of `peers/ssd.py`, and then mamba-ssm on the same card."""

import argparse
import sys
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import torch
from torch import Tensor

from motley.kernels.documents import Documents
from motley.kernels.mamba.scan import scan

PEERS = Path(__file__).parent / "peers"


def motley_scan(inputs: tuple[Tensor, ...], documents: Documents) -> Tensor:
    """The workload's tensors have a batch dimension. Squeezing it, unlike indexing, copies no gradient."""
    return scan(*(tensor.squeeze(0) for tensor in inputs), documents).unsqueeze(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peer", action="store_true", help="skip mamba-ssm, which autotunes for minutes")
    parser.add_argument("--tokens", nargs="+", type=int, help="default: the workload's")
    args = parser.parse_args()

    # ssd.py imports both of its peers at the top. Those that will not run need not be installed.
    unused = ["fla.ops.simple_gla"] + ["mamba_ssm.ops.triton.ssd_combined"] * args.no_peer
    sys.modules.update({name: Mock() for name in unused})
    sys.path.insert(0, str(PEERS))
    import ssd

    for tokens, packed in product(args.tokens or ssd.SSD_TOKENS, (False, True)):
        lengths, (inputs, dy) = ssd.workloads.ssd_documents(tokens, packed), ssd.draw(tokens)
        case = {"tokens": tokens, "documents": len(lengths)}
        mine = partial(motley_scan, documents=Documents.of(lengths, torch.device("cuda")))
        first_call = ssd.measure.seconds(partial(ssd.both_ways, mine, inputs, dy))
        results, costs = ssd.run(mine, inputs, dy)
        ssd.measure.report(scan="motley", **case, **costs, first_call_s=round(first_call, 2))
        if not args.no_peer:
            theirs, costs = ssd.run(ssd.mamba_scan(lengths, chunk_size=128), inputs, dy)
            errors = {name: ssd.relative_error(results[name], theirs[name]) for name in theirs}
            ssd.measure.report(scan="mamba_ssm", **case, **costs, relative_difference=errors)


if __name__ == "__main__":
    main()
