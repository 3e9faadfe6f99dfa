"""The models that the tests serve. Run as a module, it downloads the one real model, so that they can run offline."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.checkpoint import Checkpoint
from baton.config.schema import Config

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL = ["<|bos|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(special=(), added=()):
    """A token for each byte, so every other character than ASCII spans tokens."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, *special])
    tokenizer.add_tokens(list(added))
    return tokenizer


def character_tokenizer():
    pieces = [*SPECIAL, "\n", *map(chr, range(32, 127))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def build(folder, family="Llama", tokenizer=None, template=CHATML, seed=0, **settings):
    """Saves a tiny random model in `folder`, and returns it as transformers runs it."""
    import torch
    import transformers

    tokenizer = tokenizer or byte_tokenizer()
    defaults = {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 72,
        "intermediate_size": 104,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "max_position_embeddings": 2048,
        "bos_token_id": 0,
        "eos_token_id": EOS,
    }
    config = getattr(transformers, f"{family}Config")(**defaults | settings)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():  # Biases and norms start as constants, which would hide a slip.
        parameter.data.normal_(1 if "norm" in name else 0, 0.2)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "bos_token": SPECIAL[0]}))
    return model


if __name__ == "__main__":
    Checkpoint.fetch(Config(model=SMOL), weights=True)
