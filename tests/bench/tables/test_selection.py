"""The rule by which trials are selected, on figures that are written out."""

from gccs_bench.measures import WarningRecord
from gccs_bench.tables.records import Trial
from gccs_bench.tables.tuning import clean_floor, select


def trial(decay, clean, worst_case, **rest):
    return Trial(None, decay, 0.01, clean, worst_case, **rest)


def decays(**rows):
    selected = select(rows, clean_floor(rows.values()))
    return {name: one.weight_decay for name, one in selected.items()}


def test_a_warning_does_not_count_against_a_trial():
    warned = trial(2, 0.9, 0.5, warnings=[WarningRecord("flat margins", "")])
    assert decays(row=[trial(1, 0.9, 0.3), warned]) == {"row": 2}


def test_a_collapsed_trial_is_selected_only_if_there_is_no_other():
    collapsed = trial(2, 0.95, 0.95, collapsed="it nearly always predicts one class")
    assert decays(row=[trial(1, 0.5, 0.1), collapsed], lost=[collapsed]) == {"row": 1, "lost": 2}


def test_robustness_is_not_bought_below_the_floor():
    row = [trial(1, 0.99, 0.1), trial(2, 0.95, 0.3), trial(3, 0.96, 0.2), trial(4, 0.8, 0.6)]
    assert decays(row=row) == {"row": 2}


def test_the_more_accurate_row_may_use_what_the_other_may():
    plain = [trial(3.2, 0.793, 0.15), trial(6.4, 0.76, 0.32)]
    accurate = [trial(3.2, 0.827, 0.18), trial(6.4, 0.75, 0.36)]
    assert decays(plain=plain, accurate=accurate) == {"plain": 6.4, "accurate": 6.4}


def test_a_floor_between_two_rows_opens_no_gap():
    above = [trial(1, 0.8, 0.1), trial(2, 0.755, 0.3)]
    just_below = [trial(1, 0.8, 0.1), trial(2, 0.745, 0.3)]
    far_below = [trial(1, 0.8, 0.1), trial(2, 0.6, 0.3)]
    assert decays(a=above, b=just_below, c=far_below) == {"a": 2, "b": 2, "c": 1}


def test_a_trace_of_robustness_is_not_worth_points_of_accuracy():
    assert decays(row=[trial(1, 0.8, 0.0), trial(2, 0.76, 0.004)]) == {"row": 1}
