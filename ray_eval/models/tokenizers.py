"""Has Transformers set a model's tokenizer up, and keeps it in a form that runs without."""

import contextlib
import json
from typing import Any

import tokenizers

from ray_eval.core.errors import EvaluationError
from ray_eval.core.fingerprints import digest
from ray_eval.corpus.chat_templates import ChatTemplate
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.engines.torch.gguf_files import GgufModel
from ray_eval.spec.engine_options import is_gguf
from ray_eval.spec.windows import Specials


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
    template, chat_specials = _chat(loaded, specials)
    return Tokenizer(
        json.dumps(definition), specials, after_bos, after, fingerprint, template, chat_specials
    )


def _chat(loaded: Any, specials: Specials) -> tuple[ChatTemplate | None, Specials]:
    """Returns the chat template, and the special tokens with which a chat's windows begin."""
    no_prefix = Specials(None, None, False)
    named = [(k, v) for k, v in loaded.special_tokens_map.items() if isinstance(v, str)]
    try:
        usual = loaded.get_chat_template()
        with_tools = loaded.get_chat_template(tools=[])
        template = ChatTemplate(usual, tuple(named), None if with_tools == usual else with_tools)
    except ValueError:  # it has none
        return None, no_prefix
    with contextlib.suppress(Exception):  # a broken template is reported when a chat needs it
        opening = template.render([{"role": "user", "content": "a"}])
        if loaded.bos_token and opening.startswith(loaded.bos_token):
            return template, Specials(specials.bos, specials.bos, specials.adds_bos)
    return template, no_prefix
