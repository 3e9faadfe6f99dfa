"""What each kind of smaller number costs in perplexity, through a cluster.

python -m benchmarks.perplexity [MODEL]
"""

import math
import random
import shutil
import sys
import tempfile
from pathlib import Path

from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from baton_cli.bench.prose import Prose
from tests import models
from tests.cluster import Cluster

PASSAGES, PASSAGE_TOKENS = 8, 512


def perplexity(model: Path, passages: list[str], **settings: object) -> float:
    with Cluster(model, context={"num_instances": 0}, **settings) as cluster:
        choices = cluster.complete(passages, max_tokens=0, echo=True, logprobs=0)["choices"]
    logprobs = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"][1:]]
    return math.exp(-sum(logprobs) / len(logprobs))


def main(name: str) -> None:
    folder, prose, chance = (
        Checkpoint.fetch(Config(model=name), weights=True).folder,
        Prose(None, name),
        random.Random(0),
    )
    passages = [prose.passage(PASSAGE_TOKENS, chance) for _ in range(PASSAGES)]
    for label, settings in {
        "as published": {},
        "quantization: int8": {"quantization": "int8"},
        "quantization: fp8": {"quantization": "fp8"},
        "FP8 KV": {"both": {"kv_cache_config": {"dtype": "fp8"}}},
    }.items():
        print(f"{label}: {perplexity(folder, passages, **settings):.3f}", flush=True)
    for label, block in {"a scale for each matrix": None, "for each block": [128, 128]}.items():
        with tempfile.TemporaryDirectory() as scratch:
            models.store_as_fp8(copy := Path(shutil.copytree(folder, Path(scratch, "model"))), block)
            print(f"FP8 checkpoint, {label}: {perplexity(copy, passages):.3f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct")
