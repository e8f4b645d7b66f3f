"""One of two ranks, which validates its share of the triples and prints the metrics of all.

python -m tests.client.distributed TARGET STORE_FILE RANK
"""

import json
import os
import random
import sys

import numpy as np
import torch.distributed as dist

import gausscore
from tests.operating import contents

TRIPLES = np.random.default_rng(0).integers((20, 2, 20), size=(41, 3))

if __name__ == "__main__":
    target, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    random.seed(0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    weights, gathered = contents(), [None, None]
    with (
        gausscore.Client(target) as client,
        gausscore.Validator(client, TRIPLES[rank::2], known=TRIPLES, similarity="kl") as validator,
    ):
        report = validator.submit(weights["entities"], weights["relations"])
        dist.all_gather_object(gathered, (report.result().both, validator.model.name))
    dist.destroy_process_group()
    shares, names = zip(*gathered, strict=True)
    print(json.dumps([sum(shares).mrr, sum(shares).mean_rank, len(set(names))]))
