"""Checks that a candidate that gets its reference's ids would give nearly those by itself."""

from collections import Counter
from dataclasses import replace
from functools import partial

from ray_eval.core.errors import InputError
from ray_eval.corpus.tokenizer import HeldTokenizer, Tokenizer
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.spec.job import needs_chat_template
from ray_eval.steps.context import Context
from ray_eval.steps.executor import Executor
from ray_eval.steps.pairs import Pair, have_same_ids
from ray_eval.steps.prepare import prepare
from ray_eval.store.corpora import groups_of_parts, id_counts
from ray_eval.store.store import Store

_STRAY_SHARE = 0.002
_STRAY_TOKENS = 4
_CURE = (
    "Check how the GGUF file was converted. To judge its weights alone, give both models one "
    "tokenizer with --tokenizer."
)


def check_templates(
    pair: Pair, reference: Tokenizer, candidate: Tokenizer, context: Context
) -> None:
    """A turn's few markers would pass for stray tokens, so the templates must agree exactly."""
    has_chats = needs_chat_template(pair.reference.corpus.given)
    if not has_chats or reference.chat_template == candidate.chat_template:
        return
    held = replace(reference, chat_template=candidate.chat_template)
    checkpoint = replace(pair.reference.checkpoint, tokenizer=HeldTokenizer(str(pair), held))
    swapped = replace(pair.reference, checkpoint=checkpoint)
    corpora = list(prepare([pair.reference, swapped], context).corpora.values())
    if len(corpora) < 2 or not have_same_ids(*corpora):
        raise InputError(f"{pair}: their chat templates differ on this corpus. {_CURE}")


def count_strays(
    reference: TokenizedCorpus, candidate: TokenizedCorpus, store: Store, executor: Executor
) -> int:
    """Returns how many tokens one has that the other lacks, wherever they are."""

    def counts(corpus: TokenizedCorpus) -> Counter[int]:
        count = partial(id_counts, store, corpus)
        return sum(executor.map(count, groups_of_parts(corpus)), Counter())

    of_reference = counts(reference)
    of_candidate = counts(candidate)
    return max((of_reference - of_candidate).total(), (of_candidate - of_reference).total())


def check_strays(pair: Pair, strays: int, tokens: int) -> None:
    if strays > max(_STRAY_SHARE * tokens, _STRAY_TOKENS):
        share = f"{strays:,} of this text's {tokens:,} tokens"
        raise InputError(f"{pair}: their tokenizers differ in {share}. {_CURE}")
