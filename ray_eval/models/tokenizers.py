"""Has Transformers or llama.cpp set a model's tokenizer up, and keeps it in a portable form."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import tokenizers

from ray_eval.core.errors import EvaluationError
from ray_eval.core.fingerprints import digest
from ray_eval.corpus.chat_templates import ChatTemplate
from ray_eval.corpus.llama_cpp.vocabulary import SPECIAL, Vocabulary
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.engines.gguf_header import excerpt, parts_of, read_header
from ray_eval.engines.torch.gguf_files import GgufModel
from ray_eval.spec.engine_options import is_gguf
from ray_eval.spec.windows import Specials

_TEMPLATE = "tokenizer.chat_template"
# By these, llama.cpp decides which tokens strip the whitespace beside them.
_MODEL_KEYS = ("general.architecture", "general.name")


def load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Tokenizer:
    from transformers import AutoTokenizer

    if is_gguf(name):
        file = GgufModel(name)
        with file.arguments() as source:
            loaded = AutoTokenizer.from_pretrained(**source, add_bos_token=file.adds_bos)
    else:
        loaded = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code, mistral_format=False
        )
    return portable(loaded)


def portable(loaded: Any) -> Tokenizer:
    """Copies a tokenizer of Transformers into a form that needs only `tokenizers`."""
    if not hasattr(loaded, "backend_tokenizer"):
        raise EvaluationError(
            f"{type(loaded).__name__} cannot say which bytes a token stands for. Name a tokenizer "
            "that has a tokenizer.json with the model's 'tokenizer' key."
        )
    backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    sample = backend.encode("a")
    of_text = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    if not of_text:
        raise EvaluationError("it makes no token of the text 'a'. Check its vocabulary files.")
    before = tuple(sample.ids[: of_text[0]])
    after = tuple(sample.ids[of_text[-1] + 1 :])
    adds_bos = before[:1] == (loaded.bos_token_id,)
    specials = Specials(loaded.bos_token_id, loaded.eos_token_id, adds_bos)
    # Post-processing adds the special tokens noted above, and trims spaces from the offsets.
    definition = json.loads(backend.to_str()) | {"post_processor": None}
    if definition["model"].get("dropout"):  # left from training, it would make every run differ
        definition["model"]["dropout"] = None
    fingerprint = digest([definition, vars(specials), before, after])
    after_bos = before[1:] if adds_bos else before
    template = _template_of(loaded)
    return Tokenizer(json.dumps(definition), specials, after_bos, after, fingerprint, template)


def load_llama_cpp_tokenizer(name: str) -> Tokenizer:
    """Reads a GGUF file's tokenizer as llama.cpp does."""
    path = Path(name)
    with path.with_name(parts_of(path.name)[0]).open("rb") as file:
        header = read_header(file)
        entries = header.metadata
        own = [key for key in entries if key.startswith("tokenizer.") and _TEMPLATE not in key]
        checksum = hashlib.sha256(excerpt(file, header, own)).hexdigest()
        of_model = entries.keys() & _MODEL_KEYS
        vocabulary, definition = _ask_llama_cpp(excerpt(file, header, [*own, *of_model]))

    def id_of(kind: str, default: int = -1) -> int | None:
        """Where a file names none, llama.cpp's default may be any token, such as a comma."""
        ids = range(len(vocabulary.texts))
        named = entries.get(f"tokenizer.ggml.{kind}_token_id")
        if isinstance(named, int) and named in ids:
            return named
        is_added = default in vocabulary.adds_before + vocabulary.adds_after
        if default in ids and (is_added or vocabulary.attributes[default] & SPECIAL):
            return default
        return None

    named_ids = {
        "bos_token": id_of("bos", vocabulary.bos),
        "eos_token": id_of("eos", vocabulary.eos),
        "unk_token": id_of("unknown"),
        "pad_token": id_of("padding"),
    }
    adds_bos = vocabulary.adds_before[:1] == [named_ids["bos_token"]]
    specials = Specials(named_ids["bos_token"], named_ids["eos_token"], adds_bos)

    template = None
    source = entries.get(_TEMPLATE)
    if source:
        named = [(k, vocabulary.texts[n]) for k, n in named_ids.items() if n is not None]
        template = ChatTemplate(source, tuple(named), entries.get(f"{_TEMPLATE}.tool_use"))
    return Tokenizer(
        definition=definition,
        specials=specials,
        adds_before=tuple(vocabulary.adds_before[1:] if adds_bos else vocabulary.adds_before),
        adds_after=tuple(vocabulary.adds_after),
        fingerprint=digest(["llama.cpp", checksum, vocabulary.attributes, vars(specials)]),
        chat_template=template,
        library="llama.cpp",
    )


@functools.lru_cache(maxsize=1)
def _ask_llama_cpp(gguf: bytes) -> tuple[Vocabulary, str]:
    """Returns a vocabulary and its JSON. All quantizations of a model have the same."""
    vocabulary = Vocabulary.of(gguf)
    return vocabulary, vocabulary.to_json()


def _template_of(loaded: Any) -> ChatTemplate | None:
    named = [(k, v) for k, v in loaded.special_tokens_map.items() if isinstance(v, str)]
    try:
        usual = loaded.get_chat_template()
        with_tools = loaded.get_chat_template(tools=[])
    except ValueError:  # it has none
        return None
    return ChatTemplate(usual, tuple(named), None if with_tools == usual else with_tools)
