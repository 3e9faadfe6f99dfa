"""`/tokenize` and `/detokenize`, in vLLM's shape."""

from orchestrator.prompts import Prompts
from orchestrator.schemas import Body, Conversation, Items, TokenId
from orchestrator.text.template import Json


class TokenizeRequest(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: Items[TokenId]


def tokenize(fields: Json, prompts: Prompts, max_seq_len: int) -> Json:
    """Takes `prompt`, or `messages` as a chat request does."""
    if fields.get("messages") is None:
        request = TokenizeRequest.parse(fields)
        tokens = prompts.encode(request.prompt, "prompt", max_seq_len, add_special_tokens=request.add_special_tokens)
    else:
        tokens = list(prompts.of_conversation(Conversation.parse(fields), max_seq_len, block_size=None).tokens)
    return {"count": len(tokens), "max_model_len": max_seq_len, "tokens": tokens}


def detokenize(fields: Json, prompts: Prompts) -> Json:
    tokens = DetokenizeRequest.parse(fields).tokens
    prompts.check_ids(tokens, "tokens")
    return {"prompt": prompts.tokenizer.decode(tokens)}
