"""Which calls are admitted, what they may cost, and the threads on which their work runs."""
