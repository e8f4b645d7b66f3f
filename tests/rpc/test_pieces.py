import pytest

from gausscore.v1 import evaluation_pb2 as pb
from gausscore_server.rpc.pieces import serialise_in_pieces


@pytest.mark.parametrize("groups", [0, 3, 1000])
def test_a_response_in_pieces_reads_back_whole_and_is_left_as_it_was(groups):
    listed = [pb.Group(name=str(i), metrics={"both": {"mrr": i, "hits": {1: 0.5}}}) for i in range(groups)]
    report = pb.Report(
        version="v",
        metrics={"both": {"mrr": 0.25}},
        known={"model": 3},
        by_relation=listed,
        by_relation_type=listed[:2],
        skipped={"ints": [4, 5]},
    )
    response = pb.EvaluateResponse(report=report, payload={"size": 9})
    assert pb.EvaluateResponse.FromString(serialise_in_pieces(response)) == response
    assert response.report == report
