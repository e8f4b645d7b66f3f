"""The settings under which a model ranks as PyKEEN's KG2E ranks it."""

from typing import Any

from gausscore.errors import InvalidArgument, quote


def settings(class_name: str, exact: bool) -> dict[str, Any]:
    """`similarity`, `exact` and `scale` for the class of a KG2E interaction's similarity, and its `exact`."""
    if class_name == "NegativeKullbackLeiblerDivergence":
        # PyKEEN's inexact form drops the factor ½ along with the constant.
        return {"similarity": "kl", "exact": bool(exact), "scale": 1.0 if exact else 2.0}
    if class_name == "ExpectedLikelihood":
        # PyKEEN's score has the opposite sign and no factor ½, and its training adapts to that. Its exact form adds a
        # constant that depends on the batch's shape, where ours uses the dimension; neither changes any rank.
        return {"similarity": "expected_likelihood", "exact": bool(exact), "scale": -2.0}
    raise InvalidArgument(
        f"the KG2E similarity {quote(class_name)} is neither NegativeKullbackLeiblerDivergence nor ExpectedLikelihood"
    )
