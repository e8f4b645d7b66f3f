"""Training a model of triples where its tables live. `trainer.Trainer` is the way in."""
