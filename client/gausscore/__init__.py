"""The client of gausscore, a gRPC service that scores and evaluates Gaussian embeddings."""

from gausscore._best import BestSnapshot
from gausscore._client import AsyncClient, Client
from gausscore._connection import Tls
from gausscore._model import AsyncModel, Model
from gausscore._tensors import Gradient, Loss, TrainStep
from gausscore._trainer import AsyncTrainer, Trainer
from gausscore.classification import Classification
from gausscore.comparison import Comparison, compare
from gausscore.errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from gausscore.gaussian import Gaussian
from gausscore.metrics import Metrics
from gausscore.results import KeptVersion, LabelIds, ModelContents, ModelInfo, Report, TopK
from gausscore.training import TrainerInfo, TrainerSettings, TrainingResult
from gausscore.validation import Validator

__all__ = [
    "AsyncClient",
    "AsyncModel",
    "AsyncTrainer",
    "BestSnapshot",
    "Cancelled",
    "Classification",
    "Client",
    "Comparison",
    "DeadlineExceeded",
    "Error",
    "FailedPrecondition",
    "Gaussian",
    "Gradient",
    "Internal",
    "InvalidArgument",
    "KeptVersion",
    "LabelIds",
    "Loss",
    "Metrics",
    "Model",
    "ModelContents",
    "ModelInfo",
    "NotFound",
    "PermissionDenied",
    "Report",
    "ResourceExhausted",
    "Tls",
    "TopK",
    "TrainStep",
    "Trainer",
    "TrainerInfo",
    "TrainerSettings",
    "TrainingResult",
    "Unauthenticated",
    "Unavailable",
    "Validator",
    "compare",
]
