"""The page of a gate whose candidates are servers."""

import pytest

import ray_eval
from tests.servers.conftest import bigram, job, server  # noqa: F401
from tests.support.mock_server import Reply, noisy, without_echo
from tests.support.pages import cut_off, written

# ruff: noqa: F811


@pytest.mark.parametrize("before", [lambda _: None, without_echo])
def test_it_shows_where_they_part_and_marks_a_pass_that_no_longer_stands(
    page, server, bigram, job, before
):
    server.before = before
    server.version = "<img src=x>"
    server.table = noisy(bigram.table, 0.05)
    job["gate"] = {"reference": bigram.folder, "max_generated_tokens": 2400}
    (row,) = ray_eval.gate(job).to_dicts()
    page.open(written(job["out"]))
    text = " ".join(page.each("#gates", "one.textContent"))
    assert f"{row['sampled_kld']:.4g}" in text
    assert all(title in text for title in ("By domain", "By context", "worst generated tokens"))
    assert "not its last check" not in text
    for width in 1280, 320:
        page.open(job["out"] / "report.html", width)
        assert page.text(".finding").startswith(f"{row['candidate']} (server) passes against")
        assert not cut_off(page)

    server.before = lambda request: Reply(400) if request.get("seed") else before(request)
    with pytest.raises(ray_eval.EvaluationError):
        ray_eval.gate(job)
    page.open(written(job["out"]))
    assert "not its last check" in page.text("#gates")


def test_a_server_that_stays_regressed_stays_on_the_page(page, server, bigram, job):
    for noise in 0, 1, 1, 1:
        server.table = noisy(bigram.table, noise)
        ray_eval.run(job)
    page.open(written(job["out"]))
    assert page.text("#earlier").count("Perplexity rose") == 1
