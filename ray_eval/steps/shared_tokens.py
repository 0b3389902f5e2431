"""Lets a gate have llama.cpp's tokenizer on one side only.

llama.cpp and Transformers differ on a few tokens of most long texts, and KLD needs equal ids. So
the candidate gets the reference's ids, if its own tokenizer would give nearly those.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ray_eval.core.errors import InputError
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.spec.job import Job
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.executor import Executor
from ray_eval.steps.pairs import Pair, references_of
from ray_eval.store.corpora import groups_of_parts, id_counts
from ray_eval.store.store import Store

_STRAY_SHARE = 0.002
_STRAY_TOKENS = 4
_CURE = (
    "Check how the GGUF file was converted. To judge its weights alone, give both models one "
    "tokenizer with --tokenizer."
)


def with_shared_tokenizers(job: Job, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    def takes_it(reference: Evaluation, candidate: Evaluation) -> bool:
        own = candidate.checkpoint
        names_another = own.given.tokenizer and own.tokenizer != reference.checkpoint.tokenizer
        is_mixed = reference.has_llama_cpp_tokenizer != candidate.has_llama_cpp_tokenizer
        return is_mixed and not names_another

    return [
        replace(one, tokenized_as=reference) if reference and takes_it(reference, one) else one
        for reference, one in zip(references_of(job, evaluations), evaluations, strict=True)
    ]


def check_templates(pair: Pair, reference: Tokenizer, candidate: Tokenizer) -> None:
    """Takes a pair whose ids differ. A turn's few markers would pass for stray tokens."""
    if pair.reference.corpus.given.messages_field and _template(reference) != _template(candidate):
        raise InputError(f"{pair}: their chat templates differ. {_CURE}")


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


def _template(tokenizer: Tokenizer) -> object:
    template = tokenizer.chat_template
    if not template:
        return None
    named = [token for token in template.special_tokens if token[0] in template.source]
    return template.source, template.tool_source, sorted(named)
