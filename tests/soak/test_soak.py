from gausscore.v1.methods import METHODS
from tests.soak.cases import CASES
from tests.soak.soak import soak


def test_the_soak_has_a_case_for_every_rpc():
    assert CASES.keys() == METHODS.keys()


def test_callers_get_right_answers_in_time_and_lose_no_write_amid_faults():
    for summary in soak(seconds=4).values():
        assert summary["updated"] and summary["kept"] and summary["deleted"]
