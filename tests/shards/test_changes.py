from tests.catalogues import check_a_changing_shop


def test_filters_follow_a_changing_catalogue_on_every_rank(sharded):
    check_a_changing_shop(sharded, 4080, rounds=3)  # its added rows begin a new page
