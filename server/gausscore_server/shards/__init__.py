"""Tables divided among the processes of a torchrun job. In this package, a rank is such a process's number.

Only `joining` and `channel` import torch.
"""
