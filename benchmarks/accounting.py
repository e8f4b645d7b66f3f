"""`gausscore`, with the most memory that was ever reserved at once kept in the file that RESERVED names."""

import os
import sys

import numpy as np

COMMAND = [sys.executable, "-m", "benchmarks.accounting"]

if __name__ == "__main__":
    from gausscore.__main__ import main
    from gausscore_server.engine.scheduling.admission import Ticket
    from gausscore_server.engine.store.budget import MemoryBudget

    most, now = np.memmap(os.environ["RESERVED"], np.int64), {}

    def watch(owner, name, held):
        """After each call of a method that reserves memory, add up what its object and the others hold."""
        reserve = getattr(owner, name)

        def reserve_and_note(self, *arguments, **options):
            reserve(self, *arguments, **options)
            now[owner] = lambda: held(self)
            most[0] = max(most[0], sum(each() for each in list(now.values())))

        setattr(owner, name, reserve_and_note)

    watch(Ticket, "reserve_working", lambda ticket: ticket._admission.bytes)
    watch(MemoryBudget, "grant", lambda budget: sum(c.device_bytes + c.host_bytes for c in budget._claims.copy()))
    main()
