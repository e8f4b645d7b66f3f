from gausscore_server.kernels.scan import Pace


def test_slices_shorten_while_the_device_is_shared_and_still_cover_every_row():
    pace = Pace()
    slices = pace.parts(600, 60)
    alone = next(slices)
    pace.is_shared = True
    shared = next(slices)
    pace.is_shared = False
    taken = [alone, shared, *slices]
    lengths = [part.stop - part.start for part in taken]
    assert lengths[1] < min(lengths[0], *lengths[2:]) / 2
    assert max(lengths) <= 60
    assert [row for part in taken for row in range(600)[part]] == list(range(600))
