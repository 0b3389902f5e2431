"""The real client of the hub, against a stand-in."""

import pytest
from huggingface_hub import constants, hf_api

from ray_eval import Corpus, InputError, Model
from ray_eval.corpus.listing import find_corpus
from ray_eval.spec.job_file import read_job
from tests.conftest import REPOSITORY
from tests.support import hub
from tests.support.corpora import read, texts_of
from tests.support.finding import find_checkpoint


@pytest.fixture(autouse=True)
def _stand_in(tmp_path, monkeypatch):
    with hub.serving() as url:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.chdir(tmp_path)
        yield


@pytest.mark.parametrize(
    ("source", "keys", "texts"),
    [
        ("wikitext-2", {}, ["", "wikitext-2-raw-v1 test"]),
        ("wikitext-103", {"split": "train"}, ["", "wikitext-103-raw-v1 train"]),
        ("c4", {}, ["validation 0", "validation 1"]),
        ("pile", {}, ["val"]),
        ("pile", {"split": "test", "revision": "v1"}, ["old test"]),
        ("allenai/c4", {"config": "en", "split": "train"}, ["train 0", "train 1"]),
        ("hf://datasets/allenai/c4/en/*.00001-*", {}, ["train 1", "validation 1"]),
        ("hf://datasets/EleutherAI/pile_val_test@v1", {}, ["old test"]),
        ("org/sharded", {"split": "test_sft"}, ["test_sft"]),
        ("org/folders", {"split": "validation"}, ["dev"]),
        ("hf://datasets/org/folders/data/train", {}, ["train"]),
        ("org/plain", {"split": "train"}, ["contest"]),
        ("org/twice", {"split": "test"}, ["a"]),
        ("org/slash", {"split": "test"}, ["en"]),
    ],
)
def test_a_data_set_by_name_online_and_then_offline(monkeypatch, source, keys, texts):
    assert texts_of(source, **keys) == texts
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert texts_of(source, **keys) == texts


def test_a_data_set_is_known_by_its_files():
    def found(source, revision):
        return find_corpus(Corpus(source=source, revision=revision))

    assert found("pile", "v1").fingerprint != found("pile", "main").fingerprint
    assert found("c4", "v1").fingerprint == found("c4", "main").fingerprint
    assert found("c4", "v1").location.url == f"hf://datasets/allenai/c4@{hub.COMMITS['v1']}"
    assert [document.domain for document in read("pile")] == ["ArXiv"]


def test_a_path_goes_before_a_short_name(tmp_path):
    (tmp_path / "c4").write_text("mine")
    assert texts_of("c4") == ["mine"]


@pytest.mark.parametrize("name", ["wikitext-2", "wikitext-103", "c4", "pile"])
def test_shipped_jobs_find_their_data_sets(tmp_path, name):
    (tmp_path / name).write_text("not beside the job file")
    (corpus,) = read_job(REPOSITORY / "jobs" / f"{name}.yaml").corpora
    found = find_corpus(corpus)
    assert (found.name, found.location.is_local) == (name, False)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ("hf://datasets/allenai/c4", {}, "needs a config. Choose from: en, realnewslike"),
        ("hf://datasets/org/sharded", {}, "needs a split. Choose from: test_sft, train"),
        ("c4", {"split": "valdation"}, "Did you mean 'validation'"),
        ("c4", {"revision": "v9"}, "no such revision"),
        ("hf://datasets/org/absent", {}, "neither a path nor a data set"),
        ("hf://datasets/org/script", {}, "a loading script is never run"),
        ("hf://datasets/org/plain/*.csv", {}, r"no file for \*\.csv"),
        ("hf://org/plain", {}, "as hf://datasets/OWNER/NAME"),
        ("org/plain", {}, "no such corpus file.* hf://datasets/OWNER/NAME"),
    ],
)
def test_what_the_hub_lacks_is_named(source, keys, message):
    with pytest.raises(InputError, match=message):
        read(source, **keys)


@pytest.mark.parametrize(
    "trouble",
    [
        {"adapter/resolve/" + "a" * 40 + "/tokenizer_config.json": 504},
        {"org/adapter": 429},
        {"org/base": 429},
    ],
)
def test_a_hub_that_does_not_answer_is_not_taken_for_a_no(monkeypatch, trouble):
    monkeypatch.setattr("time.sleep", lambda _: None)
    with monkeypatch.context() as patch:
        patch.setattr(hub, "TROUBLES", trouble)
        with pytest.raises(InputError, match="The hub is busy or unreachable"):
            find_checkpoint(Model(source="org/adapter"))
    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert str(find_checkpoint(Model(source="org/adapter")).tokenizer) == "org/base"


def test_an_adapter_that_was_uploaded_with_a_config_is_an_adapter():
    assert str(find_checkpoint(Model(source="org/configured")).weights.base) == "org/base"


def test_a_tasks_short_name_takes_its_examples_from_the_training_split():
    (asked,) = read("piqa", shots=1)
    assert asked.context == "Question: train\nAnswer: b\n\nQuestion: validation\nAnswer:"
    assert find_corpus(Corpus(source="piqa", shots=1)).name == "piqa (1-shot)"
