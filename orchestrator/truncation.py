"""A client says that a conversation is over, and which part of it is worth keeping.

Only a real token prefix can be kept, since a token's KV depends on all that came before it.
"""

from typing import Annotated, NamedTuple

from pydantic import Field

from baton import worker_pb2 as pb
from baton.block_keys import count_shared
from baton.chain import Chain
from baton.errors import BadRequest
from baton.record import Record
from orchestrator.fleet import Capacity
from orchestrator.prompts import Prompt, Prompts
from orchestrator.relay import Track
from orchestrator.schemas import MAX_CHOICES, MAX_MESSAGES, Body, Conversation, Items, Label, Message, TokenId
from orchestrator.text.template import Json

Count = Annotated[int, Field(ge=0)]


class TruncateRequest(Conversation):
    messages_to_retain: Annotated[Items[Message], Field(max_length=MAX_MESSAGES)]


class TruncateTokensRequest(Body):
    prefixes: Annotated[Items[Annotated[Items[TokenId], Field(min_length=1)]], Field(max_length=MAX_CHOICES)]
    num_tokens_to_keep: Count | Items[Count]
    cache_salt: Label = ""


class Truncation(NamedTuple):
    cuts: list[tuple[int, pb.Cut]]
    """Each with the index of the block that it looks at."""
    reply: Json


def of_messages(fields: Json, prompts: Prompts, capacity: Capacity) -> Truncation:
    request = TruncateRequest.parse(fields)

    def prompt_of(messages: list[Message]) -> Prompt:
        changes = {"messages": messages, "add_generation_prompt": False, "continue_final_message": False}
        return prompts.of_conversation(request.model_copy(update=changes), capacity.max_seq_len, capacity.block_size)

    kept = count_shared(map(_essence, request.messages), map(_essence, request.messages_to_retain))
    whole = prompt_of(request.messages)
    boundary = count_shared(whole.tokens, prompt_of(request.messages[:kept]).tokens) if kept else 0
    reply: Json = {"boundary_tokens": boundary, "retained_messages": kept}
    if lost := len(request.messages_to_retain) - kept:
        reply["note"] = (
            f"the last {lost} of messages_to_retain were not kept: their KV depends on messages that were skipped"
        )
    return Truncation([_cut(whole, boundary, request.cache_salt, capacity)], reply)


def of_tokens(fields: Json, prompts: Prompts, capacity: Capacity) -> Truncation:
    request = TruncateTokensRequest.parse(fields)
    counts = request.num_tokens_to_keep
    counts = [counts] * len(request.prefixes) if isinstance(counts, int) else counts
    if len(counts) != len(request.prefixes):
        raise BadRequest("num_tokens_to_keep must be one number, or one for each prefix", param="num_tokens_to_keep")
    cuts = []
    for prefix, count in zip(request.prefixes, counts, strict=True):
        prompts.check_ids(prefix, "prefixes")
        if count > len(prefix):
            problem = f"num_tokens_to_keep is {count:,}, but its prefix has {len(prefix):,} tokens"
            raise BadRequest(problem, param="num_tokens_to_keep")
        cuts.append(_cut(Prompt(prefix, prompts.tokenizer), count, request.cache_salt, capacity))
    return Truncation(cuts, {})


async def carry_out(truncation: Truncation, track: Track) -> Json:
    """Sequences under way will store more of what was cut, so they repeat the cut when they end."""
    for relay in track.relays:
        chain = relay.chain
        for block, cut in truncation.cuts:
            follows = block * chain.block_size <= chain.known and chain.parent_key(block) == cut.parent
            if follows and chain.block_tokens(block)[: len(cut.tokens)] == cut.tokens and cut not in relay.cuts:
                relay.cuts.append(cut)
    return truncation.reply | {"freed_blocks": await track.fleet.truncate([cut for _, cut in truncation.cuts])}


def _cut(prompt: Prompt, boundary: int, cache_salt: str, capacity: Capacity) -> tuple[int, pb.Cut]:
    """At the first block that holds no kept token. If the prompt ends before it, at the one in which it ends."""
    chain = Chain(Record(prompt.tokens, pb.Sampling(), cache_salt=cache_salt, media=prompt.media), capacity.block_size)
    block = min(chain.blocks_for(boundary), chain.known // chain.block_size)
    keep = block < chain.blocks_for(boundary)
    return block, pb.Cut(parent=chain.parent_key(block), tokens=chain.block_tokens(block), keep_children=keep)


def _essence(message: Message) -> Json:
    """What it says, however it was written: null, absent and empty are all alike."""
    return message.model_dump(exclude_defaults=True)
