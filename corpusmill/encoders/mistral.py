"""Mistral published some `tokenizer.json` files, Small 3.1's among them, with the wrong splitting pattern.

They have the Tekken vocabulary and Llama 3's pattern, which was the default of the converter. The models
were trained with Tekken's. transformers puts that in when it is given `fix_mistral_regex=True`.
"""

from pathlib import Path
from typing import Any

from corpusmill.encoders.bpe.rules import RULES
from corpusmill.encoders.special_tokens import tokenizer_config

# The vocabulary is known by its last token, 后汉书, since fine-tuned models rename the special ones.
_LAST_TOKEN, _LAST_ID = "åĲİæ±īä¹¦", 131_071


def correct_pattern(config: dict[str, Any], folder: Path) -> bool:
    """Put Tekken's pattern in the place of the wrong one, and say whether there was one."""
    match config:
        case {
            "model": {"vocab": dict(vocab)},
            "pre_tokenizer": {"pretokenizers": [{"pattern": {"Regex": str(found)} as pattern}, *_]},
        } if (
            vocab.get(_LAST_TOKEN) == _LAST_ID
            and (found,) == RULES["llama3"].patterns
            and tokenizer_config(folder).get("fix_mistral_regex") is not False
        ):
            (pattern["Regex"],) = RULES["tekken"].patterns
            return True
    return False
