"""Which function handles each method. The proto declares everything else about it; see `gausscore.v1.methods`."""

from gausscore_server.rpc.exchange import Handler
from gausscore_server.rpc.handlers import evaluate, items, labels, models, queries, tensors, training, uploads

HANDLERS: dict[str, Handler] = {
    "PutModel": uploads.put_model,
    "UpdateModel": uploads.update_model,
    "DeleteModel": models.delete_model,
    "RollbackModel": models.rollback_model,
    "GetModel": models.get_model,
    "ListModels": models.list_models,
    "GetEmbeddings": models.get_embeddings,
    "ReadModel": models.read_model,
    "Score": queries.score,
    "ScoreCandidates": queries.score_candidates,
    "TopK": queries.find_top_k,
    "Evaluate": evaluate.run_evaluation,
    "EvaluateItems": items.run_item_evaluation,
    "LookUp": labels.look_up,
    "Similarity": tensors.similarity,
    "PairSimilarity": tensors.pair_similarity,
    "Loss": tensors.loss,
    "Metrics": tensors.metrics,
    "TrainStep": tensors.train_step,
    "CreateTrainer": training.create_trainer,
    "GetTrainer": training.get_trainer,
    "TrainEpoch": training.train_epoch,
    "TrainBatch": training.train_batch,
    "SnapshotTrainer": training.snapshot_trainer,
    "DeleteTrainer": training.delete_trainer,
}
"""`Stream` is not here, as it only carries calls of other methods."""
