"""A tokenizer from a table of characters."""

import json
from dataclasses import dataclass

import tokenizers

from ray_eval.core.fingerprints import digest
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.windows import Specials


@dataclass(frozen=True)
class CharacterTable:
    ids: dict[str, int]
    """Of longer entries, `<bos>` and `<eos>` are those tokens, and others are never used."""

    def __str__(self) -> str:
        return f"a table of {len(self.ids)} characters"

    @property
    def fingerprint(self) -> str:
        return digest(self.ids)

    def tokenizer(self) -> Tokenizer:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(self.ids, []))
        backend.decoder = tokenizers.decoders.Fuse()
        definition = json.dumps(json.loads(backend.to_str()))
        specials = Specials(self.ids.get("<bos>"), self.ids.get("<eos>"), adds_bos=False)
        alphabet = "".join(entry for entry in self.ids if len(entry) == 1)
        return Tokenizer(definition, specials, (), (), self.fingerprint, None, specials, alphabet)
