"""An evaluation of items on several ranks."""

from tests.engine.queries.test_items import check_a_changed_catalogue


def test_relevant_items_are_ranked_among_the_rows_of_every_rank(two):
    with two.client() as client:
        check_a_changed_catalogue(client, "kl", 3500, 14)
