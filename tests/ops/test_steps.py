from gausscore_server.kernels.pace import pace
from gausscore_server.ops.steps import paced


def test_slices_shorten_while_work_gives_way_and_still_cover_every_row(monkeypatch):
    slices = paced(240, 60)
    taken = [next(slices)]
    monkeypatch.setattr(pace, "giving_way", True)
    taken += [next(slices) for _ in range(6)]
    monkeypatch.setattr(pace, "giving_way", False)
    taken += slices
    assert [part.stop - part.start for part in taken] == [60, *[10] * 6, 60, 60]
    assert [row for part in taken for row in range(240)[part]] == list(range(240))
