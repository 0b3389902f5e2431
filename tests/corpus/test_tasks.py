import csv
import json

import polars as pl
import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval import Corpus, InputError
from ray_eval.cli.main import app
from ray_eval.corpus.listing import find_corpus
from ray_eval.corpus.tokenizing import write_parts
from ray_eval.executors.ray.submission import _pack
from ray_eval.spec.job_file import make_job, read_job
from ray_eval.spec.windows import TASK, Windowing
from tests.support import runs, tiny
from tests.support.corpora import batches_of, read, write_jsonl
from tests.support.engines import uniform

COLOURS = ["red", "green", "blue"]


def asked(number, answer, choices=COLOURS):
    return {"context": f"Q{number}:", "choices": choices, "answer": answer}


@pytest.fixture
def rendered(tmp_path):
    def rendered(records, **keys):
        (file := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
        return [one.question for one in read(file, **keys)]

    return rendered


@pytest.mark.parametrize(
    "answers",
    [
        [0, 1, 2],
        [1, 2, 3],
        ["0", " 1", "2.0"],
        ["A", "b", "(C)"],
        ["red", " green", "BLUE"],
        [0, "B", "blue"],
    ],
)
def test_answers_as_numbers_letters_and_text(rendered, answers):
    assert [one.answer for one in rendered(map(asked, range(3), answers))] == [0, 1, 2]


@pytest.mark.parametrize(
    ("records", "told", "ways"),
    [
        ([asked(0, 1), asked(1, 2)], "from 0 or numbers from 1", {"from-0": 1, "from-1": 0}),
        ([asked(0, 1), asked(1, 9)], "from 0 or numbers from 1", {}),
        ([asked(0, 3, [3, 2, 1])], "from 1 or the choices' text", {"from-1": 2, "text": 0}),
        ([asked(0, "0", ["1", "0"])], "from 0 or the choices' text", {"from-0": 0, "text": 1}),
        ([asked(0, "A", ["B", "A"])], "letters or the choices' text", {"letters": 0, "text": 1}),
    ],
)
def test_answers_that_read_two_ways_are_asked_about(rendered, records, told, ways):
    with pytest.raises(InputError, match=f"t.jsonl: its answers could be.*{told}.*--answers"):
        rendered(records)
    assert {way: rendered(records, answers=way)[0].answer for way in ways} == ways


def test_other_records_decide_a_letter_that_is_also_a_choice(rendered):
    assert [q.answer for q in rendered([asked(0, "A", ["B", "A"]), asked(1, "C")])] == [0, 2]


@pytest.mark.parametrize(
    ("record", "told"),
    [
        (asked(2, 3), "the answer 3 is out of range"),
        (asked(2, -1), "the answer -1 is out of range"),
        (asked(2, "D"), "none of the 3 choices"),
        (asked(2, "pink"), "none of the 3 choices"),
        (asked(2, 0, ["red"]), r"it has 1 choice"),
        (asked(2, 0, ["red", " "]), "choice 2 of 2 is empty"),
        (asked(2, 0, ["red", None]), "choice 2 of 2 is empty"),
        (asked(2, 0, "red"), "its choices are a string"),
        (asked(2, None), "it has no 'answer'"),
        (asked(2, 0, ["red", "\ud83d"]), "half of a character"),
    ],
)
def test_a_broken_question_is_named_or_skipped(rendered, record, told):
    records = [asked(0, 0), asked(1, 0), record]
    with pytest.raises(InputError, match=f"t.jsonl, line 3: .*{told}"):
        rendered(records)
    assert [one and one.answer for one in rendered(records, skip_broken=True)] == [0, 0, None]


def test_parquet_and_a_spreadsheets_csv_give_the_same_questions(rendered, tmp_path):
    records = [asked(n, n) for n in range(3)]
    pl.DataFrame(records).write_parquet(tmp_path / "t.parquet")
    with (tmp_path / "t.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = ([r["context"], json.dumps(r["choices"]), r["answer"]] for r in records)
        csv.writer(file).writerows([["Context", "Choices", "Answer"], *rows])
    for name in "t.parquet", "t.csv":
        assert [d.question[:3] for d in read(tmp_path / name)] == [q[:3] for q in rendered(records)]


def test_records_with_a_text_stay_text(rendered):
    assert rendered([asked(0, 0) | {"text": "abc"}], shots=2) == [None]


def test_a_template_is_only_text(rendered):
    record = {"q": "{secret} {0.__class__}", "secret": 1, "m": {"a": "x", "b": 2}, "key": "B"}
    task = {
        "intro": "{{{m.a}}} ",
        "context": "Q: {q}",
        "choices": ["{m.a}", "{m.b}!"],
        "answer": "{key}",
    }
    (one,) = rendered([record], task=task)
    assert one.pairs == [("{x} Q: {secret} {0.__class__}", end) for end in ("x", "2!")]
    assert one.answer == 1
    with pytest.raises(InputError, match=r"line 1: there is no field 'q\.__class__'"):
        rendered([record], task=task | {"context": "{q.__class__}"})


def test_a_known_task_in_the_usual_fields_keeps_its_own_numbers(rendered):
    records = [{"contexts": ["Ann", "Bo"], "ending": "won.", "answer": n} for n in (0, 1)]
    assert [one.answer for one in rendered(records, task="winogrande")] == [0, 1]


def test_keys_for_text_and_keys_for_tasks_leave_the_other_kind_alone(rendered, tmp_path):
    assert all(rendered([asked(0, 0), asked(1, 1)], min_chars=4))
    text = write_jsonl(tmp_path / "text.jsonl", ["abc"])
    plain, flagged = (find_corpus(Corpus(source=text, **k)) for k in ({}, {"shots": 2, "seed": 1}))
    assert (flagged.name, flagged.fingerprint) == (plain.name, plain.fingerprint)


def test_several_contexts_and_a_lone_ending(rendered):
    (several,) = rendered([{"contexts": ["Ann", "Bo"], "ending": "won.", "answer": "Bo"}])
    assert several[:3] == ([("Ann", "won."), ("Bo", "won.")], ["Ann", "Bo"], 1)
    (lone,) = rendered([{"context": "To be or not to", "ending": "be"}])
    assert lone[:3] == ([("To be or not to", "be")], ["be"], 0)


@pytest.mark.parametrize(
    ("task", "record", "pair", "answer"),
    [
        (
            "arc-easy",
            {
                "question": "Why?",
                "choices": {"text": ["a", "b"], "label": ["1", "2"]},
                "answerKey": "2",
            },
            ("Question: Why?\nAnswer:", "b"),
            1,
        ),
        (
            "piqa",
            {"goal": "Go", "sol1": "a", "sol2": "b", "label": 1},
            ("Question: Go\nAnswer:", "b"),
            1,
        ),
        (
            "hellaswag",
            {"activity_label": "Home", "ctx_a": "[header] Sit [title] Up", "ctx_b": "he SAT"}
            | {"endings": ["a", " [step] it  is"], "label": "1"},
            ("Home: Sit. Up He sat", " it is"),
            1,
        ),
        (
            "winogrande",
            {"sentence": "So _ won.", "option1": "Ann", "option2": "Bo", "answer": "1"},
            ("So Ann", "won."),
            0,
        ),
        ("lambada", {"text": "one two\nthree"}, ("one", "two\nthree"), 0),
        (
            "mmlu",
            {"question": " 1+1? ", "subject": "a_b", "choices": ["2", "1"], "answer": 1},
            (
                "The following are multiple choice questions (with answers) about a b.\n\n"
                "1+1?\nA. 2\nB. 1\nAnswer:",
                "B",
            ),
            1,
        ),
    ],
)
def test_the_known_tasks_usual_prompts(rendered, tmp_path, task, record, pair, answer):
    pl.DataFrame([record]).write_parquet(tmp_path / "t.parquet")
    for one in (
        rendered([record], task=task)[0],
        read(tmp_path / "t.parquet", task=task)[0].question,
    ):
        assert (one.pairs[answer], one.answer) == (pair, answer)


def shots_of(question):
    return question.pairs[0][0].split("\n\n")[:-1]


def test_examples_are_seeded_and_never_the_question_itself(rendered):
    records = [asked(n % 20, n % 20 % 3) for n in range(25)]  # five come twice
    questions = rendered(records, shots=3)
    right = {f"Q{n}: {COLOURS[n % 3]}" for n in range(20)}
    for record, question in zip(records, questions, strict=True):
        assert len(set(shots_of(question)) & right) == 3
        assert not any(shot.startswith(record["context"]) for shot in shots_of(question))
    assert len({shot for one in questions for shot in shots_of(one)}) == 4
    assert [q.pairs for q in rendered(records, shots=3)] == [q.pairs for q in questions]
    assert shots_of(rendered(records, shots=3, seed=1)[0]) != shots_of(questions[0])
    with pytest.raises(InputError, match="line 1: there are 19 examples for it beside itself"):
        rendered(records, shots=20)


def test_given_examples_keep_their_order_and_are_part_of_the_fingerprint(rendered, tmp_path):
    file = write_jsonl(tmp_path / "shots.jsonl", [asked(n, 0) for n in (9, 7, 8)])
    keys = {"shots": 3, "shots_from": file}
    assert shots_of(rendered([asked(0, 0)], **keys)[0]) == ["Q9: red", "Q7: red", "Q8: red"]
    before = find_corpus(Corpus(source=tmp_path / "t.jsonl", **keys))
    write_jsonl(file, [asked(n, 1) for n in (9, 7, 8)])
    assert (
        find_corpus(Corpus(source=tmp_path / "t.jsonl", **keys)).fingerprint != before.fingerprint
    )
    assert before.name == "t.jsonl (3-shot)"
    seeded = find_corpus(Corpus(source=tmp_path / "t.jsonl", seed=1, **keys))
    assert seeded.name == "t.jsonl (3-shot, seed 1)"


def test_lambadas_examples_have_the_harnesss_two_spaces(rendered):
    first, _ = rendered([{"text": "a b"}, {"text": "c d"}], task="lambada", shots=1)
    assert first.pairs == [("c  d\n\na", "b")]


def test_mmlu_takes_the_first_examples_of_the_same_subject(rendered, tmp_path):
    def record(subject, n):
        return {"question": f"{subject}{n}", "subject": subject, "choices": ["x", "y"], "answer": 0}

    file = write_jsonl(tmp_path / "dev.jsonl", [record(s, n) for n in range(9) for s in "ab"])
    (one,) = rendered([record("b", 99)], task="mmlu", shots=2, shots_from=file)
    assert [shot[:2] for shot in shots_of(one)[1:]] == ["b0", "b1"]


@pytest.mark.parametrize(
    ("task", "told"),
    [("helaswag", "Did you mean 'hellaswag'"), ({"choises": "{a}"}, "Did you mean 'choices'")],
)
def test_a_mistyped_task_is_refused(task, told):
    with pytest.raises(InputError, match=told):
        make_job({"models": "m", "corpora": {"source": "t.jsonl", "task": task}})


def test_a_submitted_job_takes_its_examples_along(tmp_path):
    files = [
        write_jsonl(tmp_path / name, [asked(n, 0)]) for n, name in enumerate(["t.json", "d.json"])
    ]
    corpus = {"source": files[0], "task": {}, "shots": 1, "shots_from": files[1]}
    (sent := tmp_path / "sent").mkdir()
    _pack(make_job({"models": "m", "corpora": corpus}), sent)
    files[1].unlink()
    (there,) = read_job(sent / "job.yaml").corpora
    assert read(**there.model_dump())[0].context == "Q1: red\n\nQ0:"


@pytest.mark.parametrize("keys", [{}, {"precision": 0.01}])
@pytest.mark.parametrize(
    ("context", "fed"),
    [
        (64, len("Why not: red" + "green" + "sky")),  # the prompt once
        (12, len("Why not: red" + "hy not: green" + "sky")),  # the long choice is cut elsewhere
        (8, len(" not: red" + "ot: green" + "sky")),  # choices of one length are cut alike
    ],
)
def test_plan_and_run_count_the_tokens_of_every_choice(tmp_path, context, fed, keys):
    question = {"context": "Why not:", "choices": ["green", "red", "sky"], "answer": "red"}
    job = runs.job_in(tmp_path, [question] * 5, context=context, **keys)
    job["models"] = runs.without_weights(tmp_path / "model", tiny.byte_tokenizer("eos"))
    (file := tmp_path / "job.yaml").write_text(json.dumps(job, default=str))
    with runs.using(uniform(), shard_tokens=30):
        (planned,) = json.loads(CliRunner().invoke(app, ["plan", str(file), "--json"]).stdout)
        (result,) = ray_eval.run(job).to_dicts()
    assert planned["tokens_fed"] == result["tokens_fed"] == 5 * fed


def test_a_part_holds_fewer_questions_the_more_choices_they_have(tmp_path):
    tokenizer = runs.converted(tiny.byte_tokenizer("eos"))
    reading = Windowing(TASK, 16).rule.reading
    records = [asked(n, 0, [str(choice) for choice in range(100)]) for n in range(200)]
    files = find_corpus(Corpus(source=write_jsonl(tmp_path / "t.jsonl", records)))
    (batch,) = batches_of(files)
    parts = write_parts(lambda _: ("", 0), batch, files.given, reading, tokenizer, print)
    assert sum(part.documents for part in parts) == 200
    assert max(part.documents for part in parts) * 100 < 10_000
