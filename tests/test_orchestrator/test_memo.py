import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, pre_tokenizers

from baton.block_keys import block_keys, root_key
from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from orchestrator.text import memo
from orchestrator.text.memo import PromptMemo
from orchestrator.text.tokenizer import Tokenizer, given_up_if_slow
from tests import models

FRAGMENTS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|im_",
    "end|>",
    "<|endoftext|>",
    "[x]",
    "x<|",
    " ",
    "\n",
    "  the",
    "re",
    "🙂",
    "1",
]


@pytest.fixture(scope="module", params=["real", "awkward"])
def tokenizer(request):
    tokenizer = Tokenizer(Checkpoint.fetch(Config(model=models.SMOL), weights=False))
    if (
        request.param == "awkward"
    ):  # One token eats the space before it, another overlaps the rest, and the start is special.
        tokenizer.backend.add_special_tokens([AddedToken("[x]", lstrip=True, rstrip=True), AddedToken("x<|im_s")])
        tokenizer.backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.ByteLevel()]
        )
        tokenizer.added |= {"[x]": 0, "x<|im_s": 0}
    return tokenizer


@given(
    turns=st.lists(st.lists(st.sampled_from([*FRAGMENTS, "x"]), max_size=8).map("".join), max_size=6),
    block_size=st.integers(1, 5),
)
def test_a_growing_text_gives_the_tokens_and_keys_of_doing_it_whole(tokenizer, turns, block_size):
    remembering = PromptMemo(tokenizer, "".join(FRAGMENTS))
    for count in range(len(turns) + 1):
        text = "".join(turns[:count])
        for salt in ("", "other"):
            whole = tokenizer.encode(text, add_special_tokens=False)
            tokens, keys = remembering.encode(text, salt, block_size)
            assert (list(tokens), keys) == (whole, block_keys(root_key(salt), whole, block_size))


def test_a_next_turn_tokenises_only_what_is_new_and_old_conversations_are_forgotten(tiny, monkeypatch):
    tokenizer, seen = Tokenizer(Checkpoint(tiny)), []
    monkeypatch.setattr(
        tokenizer,
        "encode_each",
        lambda texts, encode=tokenizer.encode_each: seen.append("".join(texts)) or encode(texts),
    )
    monkeypatch.setattr(memo, "REMEMBERED_TOKENS", 1000)
    remembering, history = PromptMemo(tokenizer, models.CHATML), "<|im_start|>" + "a" * 500 + "<|im_end|>"
    for text in (history, history + "<|im_start|>new", "b" * 900, history):
        remembering.encode(text, "", 16)
    assert seen == [history, "<|im_start|>new", "b" * 900, history]


def test_only_much_new_text_is_too_slow_for_the_event_loop(tiny):
    remembering, history = PromptMemo(Tokenizer(Checkpoint(tiny)), models.CHATML), "a" * 20_000 + "<|im_end|>"

    def count_if_quick(text):
        with given_up_if_slow():
            return len(remembering.encode(text, "", 16)[0])

    assert count_if_quick(history) is None
    remembering.encode(history, "", 16)
    assert count_if_quick(history + "<|im_start|>new") == 20_005
