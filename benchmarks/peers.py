"""The peers, each given the same numbers as gausscore."""

import torch
from pykeen.models import KG2E
from pykeen.triples import KGInfo


def kg2e(entities, relations):
    """PyKEEN's KG2E with the exact KL similarity and these tables."""
    info = KGInfo(len(entities.mean), len(relations.mean), create_inverse_triples=False)
    model = KG2E(triples_factory=info, embedding_dim=entities.mean.shape[1], random_seed=0)
    for representations, gaussians in (
        (model.entity_representations, entities),
        (model.relation_representations, relations),
    ):
        for representation, values in zip(representations, (gaussians.mean, gaussians.variance), strict=True):
            representation._embeddings.weight.data = torch.as_tensor(values).clone()
    return model.eval()
