import sys
from functools import partial

import pytest
from lab.notebooks.workbench import Workbench

from lab import LabError, Store
from lab.trials.corpus import Corpus
from lab.trials.timing import timer


def test_the_sides_take_turns_to_go_first_and_keep_their_own_times():
    order = []

    def side(name, wall_s):
        order.append(name)
        return timer.Timing(wall_s)

    sides = {name: partial(side, name, wall_s) for name, wall_s in {"a": 1.0, "b": 2.0, "c": None}.items()}
    times = timer.side_by_side(sides, range(3))
    assert "".join(order) == "abcbcacab"
    assert times["round", "a_s", "b_s", "c_s"].rows() == [(number, 1.0, 2.0, None) for number in (1, 2, 3)]


def test_a_process_gives_its_output_and_its_own_peak_memory():
    script = "import sys; held = b'x' * (int(sys.argv[1]) << 20); print('done'); sys.stderr.write('note 7')"
    small, large = (timer.process(sys.executable, "-c", script, mib) for mib in (0, 64))
    assert (small.result, large.result) == ("done\n", "done\n")
    assert small.peak_mib < 64 < large.peak_mib


def test_a_process_that_fails_has_no_time():
    with pytest.raises(LabError, match="exited 1: no such feed"):
        timer.process(sys.executable, "-c", "raise SystemExit('no such feed')")


def test_a_timed_store_is_not_passed_on_the_strength_of_an_earlier_one(tmp_path):
    bench = Workbench(tmp_path)
    data, other = (bench.dataset(Corpus(50, seed=seed)) for seed in (0, 1))
    for each in (data, other):
        bench.reconcile_store(bench.filled(each), data.expected)
    assert [each.verdict for each in bench.reconciliations.values()] == ["pass", "fail"]
    damaged = bench.filled(data)
    artifact = Store(damaged).artifact(Store(damaged).batches("adjustments")["batch"][0])
    artifact.unlink()
    with pytest.raises(LabError, match="damaged"):
        bench.reconcile_store(damaged, data.expected)
