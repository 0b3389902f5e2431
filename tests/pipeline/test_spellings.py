"""A series is one series, however its path is written."""

import pytest

from tests.support.sampled import Bench, records


@pytest.mark.parametrize(
    ("first", "second"), [("./run/step-1", "run/step-2"), ("run/step-1", "{}/run/step-2")]
)
def test_a_step_is_compared_with_one_whose_path_was_written_otherwise(
    tmp_path, monkeypatch, first, second
):
    def night(folder, source, scale):
        bench.run(folder, scale, job={"models": source.format(tmp_path)})
        return bench.last_run()["regressions"]

    monkeypatch.chdir(tmp_path)
    bench = Bench(tmp_path, records(40))
    assert night("run/step-1", first, 1) == 0
    assert night("other/run/step-2", "other/run/step-2", 3) == 0
    assert night("run/step-2", second, 2) > 0
    assert night("run/step-2", second, 2) == 0
    assert bench.table("latest")["series"].n_unique() == 2
