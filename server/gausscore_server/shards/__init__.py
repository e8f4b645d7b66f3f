"""Tables spread over the ranks of a torchrun job. Only `joining` and `channel` import torch."""
