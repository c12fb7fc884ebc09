"""What a tiktoken rank file leaves unsaid, for each family of models that publishes one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from corpusmill.encoders.bpe.rules import CL100K, RULES, Rule

END_OF_TEXT, LLAMA_BOS, LLAMA_EOS = "<|endoftext|>", "<|begin_of_text|>", "<|end_of_text|>"


class Family(NamedTuple):
    rule: Rule
    sizes: tuple[int, ...]  # The numbers of ranks in the family's files.
    special: Sequence[str]  # As --tiktoken would list them.
    nfc: bool = False

    def encodes_as(self, other: "Family") -> bool:
        return (self.rule, self.nfc) == (other.rule, other.nfc)


def _block(size: int, named: dict[int, str], kind: str = "") -> list[str]:
    """A range of Llama's special tokens. Those without a name are reserved, and numbered in turn."""
    reserved = _reserved(kind, count())
    return [f"<|{named[place]}|>" if place in named else next(reserved) for place in range(size)]


def _reserved(kind: str, numbers: Iterable[int]) -> Iterator[str]:
    return (f"<|{kind}reserved_special_token_{number}|>" for number in numbers)


_LLAMA3 = _block(
    256,
    {
        0: "begin_of_text",
        1: "end_of_text",
        4: "finetune_right_pad_id",
        6: "start_header_id",
        7: "end_header_id",
        8: "eom_id",
        9: "eot_id",
        10: "python_tag",
    },
)
_LLAMA4 = [
    *(LLAMA_BOS, LLAMA_EOS, "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"),
    *("<|header_start|>", "<|header_end|>", "<|eom|>", "<|eot|>", "<|step|>"),
    *_reserved("text_post_train_", range(6)),
    *("<|python_start|>", "<|python_end|>", "<|finetune_right_pad|>"),
    *_reserved("text_post_train_", range(8, 69)),
    *_block(
        1054,
        {
            0: "image_start",
            1: "image_end",
            4: "tile_x_separator",
            5: "tile_y_separator",
            10: "image",
            12: "patch",
        },
        "vision_",
    ),
    *_block(10, {8: "reasoning_thinking_start", 9: "reasoning_thinking_end"}, "reasoning_"),
    *_reserved("", range(904)),
]
_CL100K = [
    f"{END_OF_TEXT}=100257",
    "<|fim_prefix|>",
    "<|fim_middle|>",
    "<|fim_suffix|>",
    "<|endofprompt|>=100276",
]
_QWEN = [END_OF_TEXT, "<|im_start|>", "<|im_end|>", *(f"<|extra_{number}|>" for number in range(205))]

FAMILIES = {
    "gpt2": Family(RULES["gpt2"], (50_256, 50_280), [f"{END_OF_TEXT}=50256"]),  # r50k and p50k
    "cl100k": Family(CL100K, (100_256,), _CL100K),
    "o200k": Family(RULES["o200k"], (199_998,), [f"{END_OF_TEXT}=199999", "<|endofprompt|>=200018"]),
    "llama3": Family(RULES["llama3"], (128_000,), _LLAMA3),
    "llama4": Family(RULES["o200k"], (200_000,), _LLAMA4),
    "qwen": Family(RULES["qwen"], (151_643,), _QWEN, nfc=True),
}
