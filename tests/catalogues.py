"""A tagged model of items on a server, beside a plain copy that makes the same changes."""

import numpy as np

from gausscore import Gaussian
from tests import oracle

FILTERS = [([], []), (["half"], []), (["few"], []), ([], ["third"]), (["half", ["third", "few"]], ["few"])]


class Shop:
    """Means are small whole numbers and variances are 1, so that scores are exact and many of them tie."""

    def __init__(self, client, name, count, dimension=3):
        self.name, self.random = name, np.random.default_rng(count)
        self.mean, self.present = self.random.integers(-3, 4, (count, dimension)).astype(float), set(range(count))
        shares = {"half": 0.5, "third": 0.3, "few": 0.03}
        self.tags = {tag: set(self._some(int(share * count))) for tag, share in shares.items()}
        tags = {tag: sorted(ids) for tag, ids in self.tags.items()}
        client.put_model(name, entities=Gaussian(self.mean, np.ones(count)), similarity="wasserstein", tags=tags)
        self.model = client.model(name)

    def _some(self, count):
        return self.random.permutation(sorted(self.present))[:count].tolist()

    def change(self, written=0, added=0, removed=0):
        """Change, add and remove rows; and then give some the tag "half", and take "third" from others."""
        count, some = len(self.mean), self._some(written + removed)
        rows, gone = some[:written] + list(range(count, count + added)), some[written:]
        self.mean = np.resize(self.mean, (count + added, self.mean.shape[1]))
        self.mean[rows] = self.random.integers(-3, 4, self.mean[rows].shape)
        self.model.update(entities=(rows, Gaussian(self.mean[rows], np.ones(len(rows)))), remove=gone or None, add=True)
        self.present = self.present.union(rows) - set(gone)
        tagged, untagged = self._some(9), self._some(9)
        self.model.update(tag={"half": tagged}, untag={"third": untagged})
        self.tags["half"] |= set(tagged)
        self.tags["third"] -= set(untagged)

    def scores(self, query):
        return -np.square(self.mean - self.mean[query]).sum(1)

    def passing(self, where=(), where_not=()):
        groups = [[group] if isinstance(group, str) else group for group in where]
        kept = self.present.intersection(*(set().union(*(self.tags[tag] for tag in group)) for group in groups))
        return kept.difference(*(self.tags[tag] for tag in where_not))

    def check(self, where=(), where_not=()):
        asked, passing = self._some(2), self.passing(where, where_not)
        best = self.model.top_k(items=asked, k=25, where=where, where_not=where_not)
        assert [list(ids) for ids in best.ids] == [oracle.top_k(self.scores(query), 25, passing) for query in asked]


def check_a_changing_shop(client, count, rounds):
    shop = Shop(client, "changing-shop", count)
    for _ in range(rounds):
        for where, where_not in FILTERS:
            shop.check(where, where_not)
        shop.change(written=count // 50, added=35, removed=count // 20)
    for where, where_not in FILTERS:
        shop.check(where, where_not)
    client.delete_model(shop.name)
