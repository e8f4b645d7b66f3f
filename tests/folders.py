"""Reading a models folder as its owner would by hand."""

from safetensors import safe_open


def file_version(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()["version"]


def newest_journal(folder, name):
    return max((folder / ".gausscore" / name).glob("[0-9]*.journal"), key=lambda path: int(path.stem))
