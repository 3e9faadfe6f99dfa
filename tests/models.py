"""The models that the tests serve. Run as a module, it downloads the real ones, so that they can run offline."""

import json
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.checkpoint import Checkpoint
from baton.config.schema import Config

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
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
    return _save(transformers.AutoModelForCausalLM, config, folder, tokenizer, template, seed)


def store_as_fp8(folder, block=None):
    """Rewrites a checkpoint with a scale for each matrix, or for each block of one. Returns what they stand for."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    meant = dict(tensors)
    for name in [name for name in tensors if re.search(r"(_proj|w\d)\.weight$", name)]:
        (outputs, inputs), weight = tensors[name].shape, tensors[name].float()
        height, width = block or weight.shape
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0] / 448
        each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:outputs, :inputs]
        tensors[name] = (weight / each).to(torch.float8_e4m3fn)
        tensors |= {f"{name}_scale_inv": scales} if block else {f"{name}_scale": scales.squeeze()}
        meant[name] = tensors[name].float() * each
    _rewrite(folder, tensors, {"quant_method": "fp8", "weight_block_size": block}, save_file)
    return meant


def store_as_mxfp4(folder):
    """Gives a gpt-oss checkpoint random experts in MXFP4. Returns what transformers takes them for."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(folder / "model.safetensors")
    meant = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    _rewrite(folder, tensors, {"quant_method": "mxfp4"}, save_file)
    return meant


def _rewrite(folder, tensors, quantization, save_file):
    save_file(tensors, folder / "new.safetensors")
    (folder / "new.safetensors").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def build_whisper(folder):
    """Its window is 2 s, and its sizes are ragged."""
    import transformers

    names = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "nospeech"]
    tokenizer = byte_tokenizer([f"<|{name}|>" for name in [*names, "notimestamps"]])
    end, start = tokenizer.token_to_id("<|endoftext|>"), tokenizer.token_to_id("<|startoftranscript|>")
    sizes = {"layers": 2, "attention_heads": 3, "ffn_dim": 70}
    config = transformers.WhisperConfig(
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
        **{"d_model": 42, "vocab_size": tokenizer.get_vocab_size() + 101, "num_mel_bins": 20},
        **{"max_source_positions": 100, "max_target_positions": 128, "begin_suppress_tokens": None},
        **{"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start},
    )
    return _save(transformers.AutoModelForSpeechSeq2Seq, config, folder, tokenizer, None, seed=0)


def build_smolvlm(folder):
    """A picture is at most four tiles of nine tokens, and one of the whole."""
    import transformers

    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_tokenizer(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *places])
    sizes = {"hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.Idefics3Config(
        text_config=sizes | {"model_type": "llama", "vocab_size": tokenizer.get_vocab_size(), "eos_token_id": EOS},
        vision_config=sizes | {"hidden_size": 30, "image_size": 24, "patch_size": 4},
        image_token_id=tokenizer.token_to_id("<image>"),
        pad_token_id=0,
    )
    parts = "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    template = CHATML.replace("{{ m.content }}", parts)
    model = _save(transformers.AutoModelForImageTextToText, config, folder, tokenizer, template, seed=0)
    scaling = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
    (folder / "preprocessor_config.json").write_text(json.dumps(scaling))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 9}))
    return model


def _save(kind, config, folder, tokenizer, template, seed):
    import torch

    torch.manual_seed(seed)
    model = kind.from_config(config).eval()
    for name, parameter in model.named_parameters():  # Biases and norms start as constants, which would hide a slip.
        parameter.data.normal_(1 if "norm" in name and "weight" in name else 0, 0.2)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "bos_token": SPECIAL[0]}))
    return model


if __name__ == "__main__":
    for name in (SMOL, WHISPER, SMOL_VLM):
        Checkpoint.fetch(Config(model=name), weights=True)
