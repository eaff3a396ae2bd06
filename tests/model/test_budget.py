from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from splice.model.budget import Budget, Hold
from tests.solver.twin import packs

PF_OR_VFS = Budget((("PF", (0b111,)), ("VF", (0b001, 0b010, 0b100))))
SLICES = Budget((("S1", (1, 2, 4, 8, 16, 32, 64)), ("S2", (3, 12, 48)), ("S3", (15, 240)), ("S7", (255,))))


def test_a_claimed_vf_takes_the_pf_out_of_the_inventory():
    assert PF_OR_VFS.counts() == {"PF": (1, 0), "VF": (3, 0)}
    assert PF_OR_VFS.claimed({"a": {"VF": 1}}).counts() == {"VF": (3, 0)}
    assert PF_OR_VFS.claimed({"a": {"PF": 1}}).counts() == {"PF": (1, 0)}
    assert PF_OR_VFS.claimed({"a": {"PF": 1}, "b": {"VF": 1}}) is None


def test_withheld_units_are_reserved_only_when_no_claim_covers_them():
    budget = PF_OR_VFS.amended(Hold("VF", 1, claim="a", dirty=True))
    assert budget.counts() == {"VF": (3, 0)}
    assert budget.claimed({"a": {}}).counts() == {"VF": (3, 1)}
    assert Budget(PF_OR_VFS.shapes, offline=0b100).counts() == {"PF": (1, 1), "VF": (3, 1)}


def test_a_smaller_claim_keeps_the_bound_unit():
    budget = PF_OR_VFS.amended(Hold("VF", 1, "a"), Hold("VF", 2, "a", "a"))
    assert budget.claimed({"a": {"VF": 1}}).holds == (Hold("VF", 2, "a", "a"),)


def test_a_claim_can_come_back_to_its_binding_or_pass_to_a_migration_but_not_to_a_stranger():
    bound = PF_OR_VFS.amended(Hold("PF", 7, "a", "a"))
    assert bound.claimed({"a": {}, "move": {"PF": 1}}).holds == (Hold("PF", 7, "move", "a"),)
    unclaimed = bound.claimed({"a": {}})
    assert unclaimed.claimed({"a": {"PF": 1}}) == bound
    assert unclaimed.claimed({"b": {"PF": 1}}) is None


def test_nothing_is_offered_while_a_holder_has_slots_that_were_recut():
    assert PF_OR_VFS.amended(Hold("WHOLE", 1, "a", "a")).claimed({"b": {"VF": 1}}) is None


def test_a_huge_amount_is_refused():
    assert PF_OR_VFS.claimed({"a": {"VF": 2**62}}) is None


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.lists(st.sampled_from(["S1", "S2", "S3", "S7"]), max_size=3))))
def test_a_claim_fits_exactly_when_its_units_can_be_placed(history):
    budget = SLICES
    for consumer, units in history:
        budget = budget.claimed({consumer: {}})
        after = budget.claimed({consumer: Counter(units)})
        assert (after is not None) == packs(budget, units)
        budget = after or budget
        assert sum(hold.slots for hold in budget.holds) == budget.space.taken  # no two overlap
        for shape, (total, reserved) in budget.counts().items():
            more = total - reserved - sum(hold.shape == shape for hold in budget.holds)
            assert budget.space.fits({shape: more}) is not None
            assert budget.space.fits({shape: more + 1}) is None
