"""The readers of users' tensors, which take a block of rows at a time and never run a pickle's code.

`files` opens any file as named tensors, with `checkpoint` for torch's format and `strided` for the rows. `tables`
chooses a model's tables among them by name, and `pykeen` takes them from a saved KG2E model.
"""
