"""Whether the work on this thread should give way to online calls, which the scheduler alone knows."""

import threading


class _Pace(threading.local):
    giving_way = False
    """If set, scans take short slices, and leave one core to the event loop."""


pace = _Pace()
