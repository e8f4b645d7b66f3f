import gzip
import tracemalloc

import pytest

from gausscore_server.cli.files import read_text


@pytest.mark.parametrize(("name", "pack"), [("short.txt", bytes), ("short.txt.gz", gzip.compress)])
def test_reading_a_file_takes_memory_for_the_file_and_not_for_the_limit(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack("é\r\n".encode() * 400_000))
    tracemalloc.start()
    try:
        text, (_, peak) = read_text(tmp_path / name), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert text == "é\n" * 400_000
    assert peak < 20_000_000
