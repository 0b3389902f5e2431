import csv
import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval import Corpus, InputError
from ray_eval.cli.main import app
from ray_eval.corpus.cells import unpacked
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


def sheet(path, rows, **keys):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **keys).writerows(rows)
    return path


def questions_in(source, **keys):
    return [(one.question.pairs, one.question.answer) for one in read(source, **keys)]


AWKWARD = ["it's", 'say "nan"\n', "a, b' 'c", "array([1], dtype=x) \\", "long " * 20]


@pytest.mark.parametrize(
    "items", [AWKWARD, [1, -2, 30], [1.0, 2.5], [True, False], ["a", None]], ids=str
)
def test_a_list_in_a_cell_as_json_python_and_numpy_write_it(items):
    array = np.array(items)
    for cell in json.dumps(items), str(items), str(tuple(items)), str(array):
        assert unpacked(cell) == items
    assert unpacked(str([np.str_("a"), np.int64(1)])) == ["a", 1]
    assert unpacked(str({"text": array})) == {"text": items}


@pytest.mark.parametrize(
    "cell", ["[a, b]", "['a', 'b'", "(1)", "[print(1)]", "['a' ... 'b']", "[" * 9999, "{[]: 1}"]
)
def test_a_cell_that_is_no_list_stays_text(cell):
    assert unpacked(cell) == cell


@pytest.mark.parametrize("write", [json.dumps, str, lambda items: str(np.array(items))])
def test_choices_and_contexts_in_a_csv_file(tmp_path, write):
    file = sheet(tmp_path / "t.csv", [["both", "one", "key"], [write(["Ann", "Bo"]), "won", "B"]])
    task = {"context": "{one}", "choices": "{both}", "answer": "{key}"}
    assert questions_in(file, task=task) == [([("won", "Ann"), ("won", "Bo")], 1)]
    task = {"context": "{both}", "ending": "{one}", "answer": "{key}"}
    assert questions_in(file, task=task) == [([("Ann", "won"), ("Bo", "won")], 1)]
    sheet(file, [["both", "one", "key"], ["[Ann, Bo]", "won", "B"]])
    with pytest.raises(InputError, match="line 2: its contexts are a string"):
        read(file, task=task)


def test_a_sheet_whose_questions_have_different_numbers_of_options(tmp_path):
    rows = [["q", "A", "B", "C", "answer"], ["1?", "x", "y", "z", "C"], ["2?", "x", "y", "", "B"]]
    file = sheet(tmp_path / "t.csv", rows)
    expected = [([("1?", end) for end in "xyz"], 2), ([("2?", end) for end in "xy"], 1)]
    for choices in {"choices": ["{A}", "{B}", "{C}"]}, {}:
        assert questions_in(file, task={"context": "{q}"} | choices) == expected
    lettered = {"context": "{q}\nA. {A}\nB. {B}\nC. {C}\nAnswer:", "choices": list("ABC")}
    pairs = [("2?\nA. x\nB. y\nAnswer:", letter) for letter in "AB"]
    assert questions_in(file, task=lettered)[1] == (pairs, 1)

    with pytest.raises(InputError, match="line 2: there is no field 'third'"):
        read(file, task={"context": "{q}", "choices": ["{A}", "{B}", "{third}"]})
    sheet(file, [*rows, ["3?", "x", "", "z", "A"]])
    with pytest.raises(InputError, match="line 4: its choice 2 of 3 is empty"):
        read(file, task={"context": "{q}"})


@pytest.mark.parametrize("answers", [[True, False], ["TRUE", "false"]])
@pytest.mark.parametrize(
    ("choices", "expected"),
    [(["no", "yes"], [1, 0]), (["Yes.", "No."], [0, 1]), (["True", "False", "Neither"], [0, 1])],
)
def test_true_and_false_name_the_choice_that_says_so(rendered, answers, choices, expected):
    assert [one.answer for one in rendered([asked(0, a, choices) for a in answers])] == expected


def test_true_and_false_are_numbers_only_when_asked(rendered):
    records = [asked(0, answer, ["nein", "ja"]) for answer in (True, False)]
    with pytest.raises(InputError, match="choice for false first, and give --answers from-0"):
        rendered(records)
    assert [one.answer for one in rendered(records, answers="from-0")] == [1, 0]


def test_a_template_takes_an_index_into_a_list(rendered):
    record = {"turns": ["a", "b"], "options": [{"text": "x"}, {"text": "y"}], "right": [1]}
    task = {"context": "{turns[0]} {turns.1} {turns[-1]}", "answer": "{right[0]}"}
    for choices in (
        "{options.text}",
        ["{options[0].text}", "{options[1].text}", "{options[2].text}"],
    ):
        (one,) = rendered([record], task=task | {"choices": choices}, answers="from-0")
        assert (one.pairs, one.answer) == ([("a b b", "x"), ("a b b", "y")], 1)
    with pytest.raises(InputError, match=r"its field 'turns\[2\]' is empty"):
        rendered([record], task={"context": "Q: {turns[2]}", "ending": "x"})


@pytest.mark.parametrize(
    ("context", "ending", "read_as"),
    [
        ("to ", "be", "to be"),
        ("to", " be", "to be"),
        ("to \t\xa0", "  be ", "to be"),
        ("if x:\n    ", "pass", "if x:\n    pass"),
        ("if x:\n", "    pass", "if x:\n    pass"),
        ("saw the", "\n\nend", "saw the \n\nend"),
    ],
)
def test_one_space_joins_a_context_and_its_ending(rendered, context, ending, read_as):
    records = [{"context": start + context, "ending": ending} for start in "12"]
    first, _ = rendered(records, shots=1)
    assert " ".join(first.pairs[0]) == f"2{read_as}\n\n1{read_as}"


@pytest.mark.parametrize(
    ("task", "told"),
    [
        ({"context": "Q: {{q}}"}, r"To show the field 'q', write \{q\}"),
        ({"context": "{key}: {{ Q.strip() }}"}, "To show the field 'Q'"),
        ({"context": "{q}", "choices": ["{{choices[0]}}", "b"]}, "To show the field 'choices'"),
        ({"context": "q"}, r"the plain word 'q'\. To show that field, write \{q\}"),
        ({"context": "{q}", "choices": ["key", "answer"]}, "the plain word 'key'"),
        ({"context": "Q\n"}, "the plain word 'Q'"),
        ({"context": "Q: $q"}, "would not see its field 'q'"),
        ({"context": "Q: $q", "choices": ["a", "b"]}, "every question would be the same"),
    ],
)
def test_a_template_in_another_notation_is_refused(rendered, task, told):
    record = {"q": "Why?", "choices": ["a", "b"], "key": "A", "answer": "A"}
    with pytest.raises(InputError, match=told):
        rendered([record], task=task)
    (one,) = rendered([record], task={"context": '{{"q": 1}} {{x}} {{{q}}}'})
    assert one.pairs[0][0] == '{"q": 1} {x} {Why?}'


@pytest.mark.parametrize(
    "name", ["question", "Passage", "article", "support", "query", "ending", "asked"]
)
def test_a_field_of_the_prompt_is_shown_or_refused_by_name(rendered, name):
    record = asked(0, "A") | {name: "Who  rowed?", "category": "boats"}
    for keys in {}, {"task": "piqa"}, {"task": {"answer": "{answer}"}}:
        with pytest.raises(InputError, match=f"line 2: the model would not see its field '{name}'"):
            rendered([asked(0, "A"), record], **keys)
    (worded,) = rendered([record], task={"context": f"{{context}} {{{name}}}"})
    assert worded.pairs[0] == ("Q0: Who  rowed?", "red")
    (within,) = rendered([record | {"context": "Q: Who rowed?"}])
    assert within.pairs[0] == ("Q: Who rowed?", "red")


@pytest.mark.parametrize("name", ["question_text", "sentence2", "claim"])
def test_a_usual_name_with_a_suffix_is_of_the_prompt(rendered, name):
    with pytest.raises(InputError, match=f"would not see its field '{name}'"):
        rendered([asked(0, "A") | {name: "Bo rowed."}])


def test_a_sentence_of_any_name_that_alone_tells_questions_apart_is_refused(rendered):
    def noted(number, answer, note):
        return asked(number, answer) | {"note": note, "id": f"it is {note}"}

    with pytest.raises(InputError, match=r"line 2: .*would not see its field 'note'"):
        rendered([noted(0, "A", "Bo did row."), noted(0, "B", "Al did row.")])
    repeated = [noted(0, "A", "from the first exam"), noted(0, "A", "from the last exam")]
    explained = noted(0, "B", "Bats are mammals.") | {"choices": ["cod", "bat"]}
    assert len(rendered([*repeated, noted(1, "B", "from no exam"), explained])) == 4


def test_a_label_that_is_a_field_and_a_prompt_without_the_question_may_be_meant(rendered):
    record = {"question": "Buy now?", "spam": 1, "choices": ["a", "b"]}
    task = {"context": "{question}", "choices": ["ham", "spam"], "answer": "{spam}"}
    assert rendered([record], task=task, answers="from-0")[0].options == ["ham", "spam"]
    task = {"context": "Answer:", "answer": "{spam}"}
    assert rendered([record], task=task, answers="from-0")[0].pairs[1] == ("Answer:", "b")


def test_mmlus_layout_takes_fewer_options(rendered):
    record = {"question": "Q?", "subject": "x", "choices": ["Rome", "Paris", "", ""]}
    (one,) = rendered([record | {"answer": "B"}], task="mmlu")
    assert one.pairs[one.answer][0].endswith("Q?\nA. Rome\nB. Paris\nAnswer:")
    assert (one.options, one.answer) == (["A", "B"], 1)


def test_a_known_task_refuses_a_passage_that_it_would_not_show(rendered):
    record = {"question": "Who?", "passage": "Bo rowed.", "subject": "x", "choices": COLOURS}
    with pytest.raises(InputError, match="would not see its field 'passage'"):
        rendered([record | {"answer": 0}], task="mmlu")


def test_llm_foundrys_layouts(rendered):
    (choice,) = rendered([{"query": "Q: ", "choices": ["a", " b"], "gold": 0}])
    assert choice.pairs == [("Q:", "a"), ("Q:", "b")]
    (schema,) = rendered([{"context_options": ["Ann", "Bo"], "continuation": " won", "gold": 0}])
    assert schema.pairs == [("Ann", "won"), ("Bo", "won")]


@pytest.mark.parametrize("labels", ["ABC", "123"])
def test_arc_as_its_authors_publish_it_and_as_datasets_saves_it(tmp_path, labels):
    stem = "What is carbon (C)?"
    choices = [{"text": text, "label": label} for text, label in zip(COLOURS, labels, strict=True)]
    record = {"question": {"stem": stem, "choices": choices}, "answerKey": labels[1]}
    inline = stem + "".join(f" ({one['label']}) {one['text']}" for one in choices)
    pl.DataFrame([record]).write_parquet(tmp_path / "t.parquet")
    saved = str({"text": np.array(COLOURS, object), "label": np.array(list(labels), object)})
    for file in (
        write_jsonl(tmp_path / "t.jsonl", [record]),
        tmp_path / "t.parquet",
        sheet(tmp_path / "a.csv", [["AnswerKey", "question"], [labels[1], inline]]),
        sheet(tmp_path / "b.csv", [["question", "choices", "answerKey"], [stem, saved, labels[1]]]),
    ):
        pairs = [(f"Question: {stem}\nAnswer:", colour) for colour in COLOURS]
        assert questions_in(file, task="arc-easy") == [(pairs, 1)]


@pytest.mark.parametrize("delimiter", ",;")
def test_mmlu_as_its_authors_publish_it(tmp_path, delimiter):
    row = ["Up?", "a; b; c", "d; e; f", "g; h; i", "None", "D"]
    test = sheet(tmp_path / "tree_lore_test.csv", [row], delimiter=delimiter)
    dev = sheet(tmp_path / "tree_lore_dev.csv", [["Two\nlines?", *"wxyz", "B"]])
    prompt = (
        "The following are multiple choice questions (with answers) about tree lore.\n\n"
        "Two\nlines?\nA. w\nB. x\nC. y\nD. z\nAnswer: B\n\n"
        "Up?\nA. a; b; c\nB. d; e; f\nC. g; h; i\nD. None\nAnswer:"
    )
    headed = [["Question", *"ABCD", "Answer", "Subject"], [*row, "tree_lore"]]
    (padded := tmp_path / "tree_lore_val.csv").write_text(", ".join(row))
    for file in test, padded, sheet(tmp_path / "all.csv", headed):
        (one,) = read(file, task="mmlu", shots=1, shots_from=dev)
        assert one.question.pairs == [(prompt, letter) for letter in "ABCD"]
        assert (one.question.answer, one.domain) == (3, "tree_lore")

    before = find_corpus(Corpus(source=test, task="mmlu")).fingerprint
    renamed = test.rename(tmp_path / "law_test.csv")
    assert find_corpus(Corpus(source=renamed, task="mmlu")).fingerprint != before
    with pytest.raises(InputError, match=r"it needs a header.*SUBJECT_test\.csv"):
        read(renamed.rename(tmp_path / "test.csv"), task="mmlu")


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


def test_mmlus_examples_stay_where_they_repeat_each_other_or_the_question(rendered, tmp_path):
    def record(text):
        return {"question": text, "subject": "a", "choices": ["x", "y"], "answer": 0}

    file = write_jsonl(tmp_path / "dev.jsonl", map(record, "PQP"))
    for one in rendered(map(record, "TP"), task="mmlu", shots=3, shots_from=file):
        assert [shot[0] for shot in shots_of(one)[1:]] == list("PQP")
    with pytest.raises(InputError, match="there are 1 examples for it beside itself"):
        read(file, task="mmlu", shots=2, shots_from=file)


@pytest.mark.parametrize("keys", [{}, {"answers": "from-0"}])
@pytest.mark.parametrize("answers", [[1, 2, 3], ["A", "B", "C"], [0, 1, 2]])
def test_examples_have_their_own_answer_format(rendered, tmp_path, answers, keys):
    file = write_jsonl(tmp_path / "dev.jsonl", map(asked, range(3), answers))
    (one,) = rendered([asked(9, 0)], shots=3, shots_from=file, **keys)
    assert shots_of(one) == ["Q0: red", "Q1: green", "Q2: blue"]


def test_examples_have_their_own_layout_and_encoding(tmp_path):
    file = tmp_path / "t.csv"
    file.write_text("sentence,option1,option2,answer\n_ won.,Zoë,Bo,1\n", encoding="cp1252")
    record = {"contexts": ["Léa", "Bo"], "ending": "lost.", "answer": 0}
    dev = write_jsonl(tmp_path / "dev.jsonl", [record])
    (one,) = read(file, task="winogrande", encoding="cp1252", shots=1, shots_from=dev)
    assert one.context == "Léa lost.\n\nZoë"


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", " is empty"),
        (json.dumps(asked(1, 1)), ": its answers could be"),
        (json.dumps(asked(1, 0) | {"question": "Who?"}), ", line 1: the model would not see"),
        (json.dumps(asked("\ud83d", 0)), ", line 1: it holds half of a character"),
    ],
)
def test_a_fault_in_the_examples_names_their_file(rendered, tmp_path, text, told):
    (file := tmp_path / "dev.jsonl").write_text(text)
    with pytest.raises(InputError, match=f"dev.jsonl{told}"):
        rendered([asked(0, "A")], shots=1, shots_from=file)


@pytest.mark.parametrize(
    ("task", "told"),
    [
        ("helaswag", "Did you mean 'hellaswag'"),
        ({"choises": "{a}"}, "Did you mean 'choices'"),
        ({"choices": [False, True]}, "Put it in quotes"),
    ],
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
