"""Train KG2E with PyKEEN's pipeline, with gausscore ranking for the early stopper and for the test."""

import argparse

from pykeen.pipeline import pipeline

from gausscore.pykeen import Evaluator


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", metavar="HOST:PORT", help="without it, a server runs in this process")
    parser.add_argument("--dataset", default="umls", help="the name of one of PyKEEN's")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--frequency", type=int, default=10, help="the epochs between validations")
    options = parser.parse_args(arguments)
    result = pipeline(
        dataset=options.dataset,
        model="KG2E",
        evaluator=Evaluator(options.server),  # the only line that differs from plain PyKEEN
        stopper="early",
        stopper_kwargs={"frequency": options.frequency, "metric": "mrr"},
        optimizer_kwargs={"lr": 0.01},
        epochs=options.epochs,
        random_seed=0,
    )
    print("validation MRRs", *(f"{mrr:.3f}" for mrr in result.stopper.results))
    print(f"test MRR {result.get_metric('mrr'):.3f}")
    return result


if __name__ == "__main__":
    main()
