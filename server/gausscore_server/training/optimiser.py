"""What a back end is told at each step: the loss to take, and Adam's rates at that point of the schedule."""

from gausscore_server.kernels.arithmetic import KINDS
from gausscore_server.kernels.interface import VARIANCE
from gausscore_server.kernels.trainable import Objective, Optimiser, Rates
from gausscore_server.models.model import Model
from gausscore_server.training.settings import GraphSize, TrainingSettings

BETAS, EPSILON = (0.5, 0.99), 1e-8
VARIANCES = (0.02, 20.0)
FLOOR = 0.02
"""The share of the learning rate that is left after the planned epochs."""
NEGLIGIBLE, PULL = 0.1, 0.02
"""As in `Objective`."""


def variance_range(start: Model | None) -> tuple[float, float]:
    """The range that variances are kept in. It is widened to hold those of a starting model."""
    extents = [stats.extent[VARIANCE] for stats in start.catalogue.page_stats.values()] if start else []
    lowest = min([VARIANCES[0], *(float(extent.min()) for extent in extents)])
    return lowest, max([VARIANCES[1], *(float(extent.max()) for extent in extents)])


def objective(settings: TrainingSettings, variances: tuple[float, float]) -> Objective:
    scoring, (lowest, highest), bpr = settings.scoring, variances, settings.loss == "bpr"
    # A product of `group` sums of variances must stay inside float32's range, with a margin for the terms.
    group = 16 if lowest >= 0.01 and highest <= 20 else 4 if lowest >= 1e-6 and highest <= 1e5 else 1
    return Objective(
        kind=KINDS.index(scoring.similarity),
        factor=float(scoring.scale * scoring.formula.factor),
        constant=scoring.formula.constant if scoring.exact else 0.0,
        group=group,
        bpr=bpr,
        temperature=1.0 if bpr else float(settings.temperature),
        negligible=NEGLIGIBLE,
        pull=0.0 if bpr or scoring.scale < 0 else PULL,  # under a negative scale, scores have no upper bound
    )


def learning_rate(settings: TrainingSettings, epochs: float) -> float:
    """The rate after this many epochs' worth of triples. It falls in a straight line, and then stays at its floor."""
    return settings.learning_rate * max(FLOOR, 1 - epochs / settings.epochs)


def optimiser(size: GraphSize, settings: TrainingSettings, variances: tuple[float, float], rate: float) -> Optimiser:
    """In a large graph a relation moves in many more steps than an entity does, so its steps are shorter."""
    learned, slower = not settings.fixed_variance, rate * min(1.0, max(0.2, 400 / size.entities))
    entities = Rates(mean=rate, variance=rate * learned, shrink=rate * settings.weight_decay)
    relations = Rates(mean=slower, variance=slower / 2 * learned, shrink=0.0)
    return Optimiser(entities, relations, *BETAS, EPSILON, *variances)
