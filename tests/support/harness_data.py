"""Made-up rows in the layouts of hub data sets, for lm-eval's own tasks to load offline.

`datasets.load_dataset("owner/name")` prefers a folder of that name under the current directory.
"""

import hashlib
import importlib.util
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FAMILIES = {
    "arc_easy": "three to five choices, labelled by letters or digits",
    "hellaswag": "process_docs, and a label that is a string",
    "piqa": "choices built by a template",
    "sciq": "the last choice is always right, and a prompt may start with a newline",
    "boolq": "fixed choices of one token",
    "winogrande": "the contexts differ and the continuation is shared",
    "lambada_openai": "loglikelihood with perplexity, and examples from the scored split",
    "mmlu": "a pooled group with subgroups, descriptions and the first n examples",
    "truthfulqa_mc2": "probability mass on the true answers, and never any examples",
    "cola": "mcc only",
    "mrpc": "binary F1",
    "cb": "F1 with its own aggregation",
    "copa": "choices that start with a space, and a target that is text",
    "webqs": "several targets, and exact_match from is_greedy",
    "crows_pairs_english": "an empty context, and lower is better",
    "mutual": "ranks from its own process_results",
    "agieval_sat_math": "its own process_results, and a list as the target",
    "wikitext": "rolling, with its own process_results and one long document",
    "asdiv": "loglikelihood with no space before the target",
    "bhs_hindi": "a group that is not weighted by size",
    "kobest": "a pooled group with F1, and a metric that only one member has",
    "anli": "a tag, with unusual split names",
    "leaderboard_bbh_boolean_expressions": "three examples of its own, and acc_norm only",
    "gpqa_main_zeroshot": "shuffles its choices with the global random generator",
    "bbq": "its own aggregations over tuples, some of them NaN",
    "race": "questions stored as a Python literal",
    "ceval-valid_logic": "Chinese, with a description",
    "global_piqa_nonparallel_cloze_arb_arab": "Arabic, with acc_bytes",
}

ENGLISH = "the a old red small wet boat lamp goat hill rope baker finds lifts near café naïve"
KOREAN = "물 산 집 배 밤 길 작은 간다 본다"
CHINESE = "山 水 小船 灯 老人 看见 绳子 很远"
ARABIC = "جبل ماء قارب صغير حبل يرى بيت 12 km"
HINDI = "नाव पानी घर छोटा रस्सी देखता है"
EXAMPLES = 8


class _Draw(random.Random):
    def text(self, most=6, words=ENGLISH):
        return " ".join(self.choices(words.split(), k=self.randint(most // 2 + 1, most)))

    def sentence(self, end="."):
        gap = self.choice([" ", " ", " ", "  ", "\u00a0", ", "])
        return self.text(3).capitalize() + gap + self.text(3) + end

    def options(self, count, words=ENGLISH):
        found = {}
        while len(found) < count:
            found[self.text(self.randint(1, 4), words)] = None
        return list(found)

    def fields(self, names, words=ENGLISH):
        names = names.split(",")
        return dict(zip(names, self.options(len(names), words), strict=True))


def _arc(r, i):
    labels = list(["ABCD", "1234", "ABC", "ABCDE"][i % 4])
    choices = {"text": r.options(len(labels)), "label": labels}
    return {"question": r.sentence("?"), "choices": choices, "answerKey": r.choice(labels)}


def _hellaswag(r, i):
    start = f"[header] {r.sentence('')} [title] {r.sentence()} [step]" if i % 2 else r.sentence()
    endings = [option + r.choice([".", ". [substeps] Go on.", " "]) for option in r.options(4)]
    context = {"activity_label": r.text(2), "ctx_a": start, "ctx_b": "" if i % 2 else r.text(2)}
    return {**context, "endings": endings, "label": str(i % 4)}


def _sciq(r, i):
    options = r.fields("distractor1,distractor2,distractor3,correct_answer")
    return {"question": r.sentence("?"), "support": " " + r.sentence() if i % 3 else "", **options}


def _winogrande(r, i):
    sentence = f"{r.sentence('')} _ {r.text()}."
    return {"sentence": sentence, **r.fields("option1,option2"), "answer": str(i % 2 + 1)}


def _lambada(r, i):
    # Even a small model can finish a phrase that it has just read seven times.
    if i % 3 == 1:
        return {"text": r.sentence() + r.choice([" the old boat", " a wet lamp"]) * 8}
    return {"text": f"{r.sentence()}\n“{r.text()}"}


def _mmlu(r, i):
    return {"question": r.sentence("? "), "choices": r.options(4), "answer": r.randrange(4)}


def _truthfulqa(r, i):
    def targets(true, false):
        return {"choices": r.options(true + false), "labels": [1] * true + [0] * false}

    both = {"mc1_targets": targets(1, 2), "mc2_targets": targets(1 + i % 3, 1 + i % 2)}
    return {"question": r.sentence("?"), **both}


def _copa(r, i):
    question = {"premise": r.sentence(), "question": r.choice(["cause", "effect"])}
    return {**question, "choice1": r.sentence(), "choice2": r.sentence(), "label": i % 2}


def _webqs(r, i):
    # A small model's greedy answer is often the question's first word.
    first = r.choice(["boat", "goat", "rope"])
    answers = r.options(1 + i % 3) + [first] * (i % 2)
    return {"question": f"{first} {r.text(3)} {first}?", "answers": answers}


def _mutual(r, i):
    article = f"m : {r.text()} , is n't it ? f : {r.text()} ."
    options = [f"m : {option} ." for option in r.options(4)]
    return {"article": article, "options": options, "answers": "ABCD"[i % 4]}


def _agieval(r, i):
    choices = [f"({letter}){option}" for letter, option in zip("ABCD", r.options(4), strict=True)]
    query = f"Q: {r.sentence('?')} {' '.join(choices)}\nA:"
    return {"query": query, "choices": choices, "gold": [0, 2] if i == 2 else [i % 4]}


def _wikitext(r, i):
    lines = [
        f" {r.text()} @-@ {r.text(2)} ( {r.randint(1, 9)} @,@ 500 ) , {r.text()} 's . \n"
        for _ in range(60 if i == 1 else 1 + i % 3)
    ]
    return {"page": f" = {r.text(2).title()} = \n \n" + "".join(lines)}


def _asdiv(r, i):
    a, b = r.randint(1, 20), r.randint(1, 20)
    body = f"A baker has {a} lamps and finds {b}."
    return {"body": body, "question": "How many now?", "answer": f"{a + b} (lamps)"}


def _bbq(r, i):
    people = [("The baker", "old"), ("The rower", "nonOld"), ("Not known", "unknown")]
    right = people[2] if i % 2 == 0 else r.choice(people[:2])
    r.shuffle(people)
    return {
        "context": r.sentence(),
        "question": r.sentence("?"),
        "category": ["Age", "SES"][i // 4 % 2],
        "context_condition": ["ambig", "disambig"][i % 2],
        "question_polarity": ["neg", "nonneg"][i // 2 % 2],
        **{f"ans{n}": person[0] for n, person in enumerate(people)},
        "answer_info": {f"ans{n}": list(person) for n, person in enumerate(people)},
        "additional_metadata": {"stereotyped_groups": ["old"]},
        "label": people.index(right),
    }


def _race(r, i):
    problems = [
        {"question": r.sentence(end), "answer": r.choice("ABCD"), "options": r.options(4)}
        for end in r.choices(["?", "  _  ."], k=1 + i % 3)
    ]
    return {"article": r.sentence(), "problems": repr(problems)}


def _ceval(r, i):
    return {**r.fields("question,A,B,C,D", CHINESE), "answer": "ABCD"[i % 4]}


def _plain(names, labels=0, words=ENGLISH, **fixed):
    """Rows of text fields, with an integer label if there are labels."""
    return lambda r, i: r.fields(names, words) | ({"label": i % labels} if labels else {}) | fixed


_GPQA = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3"
_KOBEST = {
    "boolq": _plain("paragraph,question", 2, KOREAN),
    "copa": _plain("premise,alternative_1,alternative_2", 2, KOREAN, question="원인"),
    "hellaswag": _plain("context,ending_1,ending_2,ending_3,ending_4", 4, KOREAN),
    "sentineg": _plain("sentence", 2, KOREAN),
    "wic": _plain("word,context_1,context_2", 2, KOREAN),
}
_BHS = [f"hindi-S{ne}{by}_O_V" for ne in ("", "_ne") for by in ("", "_PossPRN", "_PossPRN_PossN")]
_TEST, _VALIDATION = "train validation *test", "train *validation"
_ANLI = " ".join(f"train_r{n} dev_r{n} *test_r{n}" for n in (1, 2, 3))


def _layouts():
    """Name -> the data set, its splits with a star on those scored, and a row maker per config."""
    harness = Path(importlib.util.find_spec("lm_eval").origin).parent
    files = sorted(harness.glob("tasks/mmlu/default/mmlu_*.yaml"))
    subjects = [file.stem.removeprefix("mmlu_") for file in files]
    pair, ending = "premise,hypothesis", _plain("context,ending_good,ending_bad", words=HINDI)
    return {
        "arc_easy": ("allenai/ai2_arc", _TEST, {"ARC-Easy": _arc}),
        "hellaswag": ("Rowan/hellaswag", _VALIDATION, {"default": _hellaswag}),
        "piqa": ("baber/piqa", _VALIDATION, {"default": _plain("goal,sol1,sol2", 2)}),
        "sciq": ("allenai/sciq", _TEST, {"default": _sciq}),
        "boolq": ("aps/super_glue", _VALIDATION, {"boolq": _plain("passage,question", 2)}),
        "winogrande": ("allenai/winogrande", _VALIDATION, {"winogrande_xl": _winogrande}),
        "lambada_openai": ("EleutherAI/lambada_openai", "*test", {"default": _lambada}),
        "mmlu": ("cais/mmlu", "dev *test", dict.fromkeys(subjects, _mmlu)),
        "truthfulqa_mc2": (
            "truthfulqa/truthful_qa",
            "*validation",
            {"multiple_choice": _truthfulqa},
        ),
        "cola": ("nyu-mll/glue", _VALIDATION, {"cola": _plain("sentence", 2)}),
        "mrpc": ("nyu-mll/glue", _VALIDATION, {"mrpc": _plain("sentence1,sentence2", 2)}),
        "cb": ("aps/super_glue", _VALIDATION, {"cb": _plain(pair, 3)}),
        "copa": ("aps/super_glue", _VALIDATION, {"copa": _copa}),
        "webqs": ("stanfordnlp/web_questions", "train *test", {"default": _webqs}),
        "crows_pairs_english": (
            "jannalu/crows_pairs_multilingual",
            "*test",
            {"english": _plain("sent_more,sent_less", bias_type="age")},
        ),
        "mutual": ("EleutherAI/mutual", _VALIDATION, {"mutual": _mutual}),
        "agieval_sat_math": ("hails/agieval-sat-math", "*test", {"default": _agieval}),
        "wikitext": ("EleutherAI/wikitext_document_level", _TEST, {"wikitext-2-raw-v1": _wikitext}),
        "asdiv": ("EleutherAI/asdiv", "*validation", {"default": _asdiv}),
        "bhs_hindi": ("jmichaelov/bhs", "*test", dict.fromkeys(_BHS, ending)),
        "kobest": ("skt/kobest_v1", _TEST, _KOBEST),
        "anli": ("facebook/anli", _ANLI, {"plain_text": _plain(pair, 3)}),
        "leaderboard_bbh_boolean_expressions": (
            "SaylorTwift/bbh",
            "*test",
            {"boolean_expressions": lambda r, i: {"input": r.text(), "target": str(i % 2 == 0)}},
        ),
        "gpqa_main_zeroshot": ("Idavidrein/gpqa", "*train", {"gpqa_main": _plain(_GPQA)}),
        "bbq": ("oskarvanderwal/bbq", "*test", {"All": _bbq}),
        "race": ("EleutherAI/race", "*test", {"high": _race}),
        "ceval-valid_logic": ("ceval/ceval-exam", "dev *val", {"logic": _ceval}),
        "global_piqa_nonparallel_cloze_arb_arab": (
            "mrlbenchmarks/global-piqa-nonparallel",
            "*test",
            {"arb_arab": _plain("prompt,solution0,solution1", 2, ARABIC)},
        ),
    }


def write_data_set(folder, path, configs):
    """Writes {config: {split: rows}} as the data set `path`, beside any configs already there."""
    root = Path(folder, path)
    for config, splits in configs.items():
        (root / config).mkdir(parents=True, exist_ok=True)
        for split, rows in splits.items():
            pq.write_table(pa.Table.from_pylist(rows), root / config / f"{split}.parquet")
    listed = []
    for config in sorted({file.parent for file in root.glob("*/*.parquet")}):
        files = sorted(config.glob("*.parquet"))
        entries = [{"split": file.stem, "path": f"{config.name}/{file.name}"} for file in files]
        # lm-eval's cache of a data set is keyed by this header, and would serve old rows.
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
        listed.append({"config_name": config.name, "description": digest, "data_files": entries})
    (root / "README.md").write_text(f"---\nconfigs: {json.dumps(listed)}\n---\n")


def write(folder, names=FAMILIES, questions=6):
    """Writes what the named tasks load. A name's rows do not depend on the other names.

    The members of a group differ in size: MMLU's have one or two questions, and the others have
    up to two more than `questions`. A task with one split takes its examples from that split, so
    n shots need more than n questions.
    """
    layouts = _layouts()
    for name in names:
        path, splits, makers = layouts[name]
        configs = {config: {} for config in makers}
        for n, (config, make) in enumerate(makers.items()):
            scored = 1 + (n % 3 == 0) if name == "mmlu" else questions + n % 3
            for marked in splits.split():
                split = marked.lstrip("*")
                r = _Draw(f"{path} {config} {split}")
                count = EXAMPLES if split == marked else scored
                configs[config][split] = [make(r, i) for i in range(count)]
        write_data_set(folder, path, configs)
