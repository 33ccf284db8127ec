"""The default model, and small random checkpoints saved by transformers."""

import json
import shutil
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import tiny_models
from tailrace_workers.protocol.checkpoint_files import fetch
from tiny_models import tiny_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
"""For Triton kernels, which run under the interpreter on a CPU."""

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAT, EURO_BYTES, EOS, VOCAB_SIZE = 2644, [173, 220, 122], 2, 49152
TINY_VOCAB_SIZE, FAMILY_SAMPLES = tiny_models.TINY_VOCAB_SIZE, tiny_models.FAMILY_SAMPLES
LLAMA3_SCALING, YARN_SCALING = tiny_models.LLAMA3_SCALING, tiny_models.YARN_SCALING

_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "{{ message.content }} {% endfor %}"
)


def sentencepiece_tokenizer():
    """Llama 2's kind: a marker for spaces, bytes as a fallback, and a BOS token."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *"abcdefghijklmnopqrstuvwxyz", "▁c", "at", "▁cat"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [("▁", "c"), ("a", "t"), ("▁c", "at")]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=_TEMPLATE,
    )


def save_tiny(folder, dtype=torch.bfloat16, max_shard_size="1GB", family="llama", **changes):
    model = tiny_model(family, **changes)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    sentencepiece_tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_oracle(model):
    """Its grouped matmul would need aligned sizes."""
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager"
    )


@torch.inference_mode()
def oracle_logits(oracle, token_ids):
    return oracle(torch.tensor([token_ids])).logits[0]


def save_without_weights(folder, context):
    """The real model's configuration and tokenizer, for scripted engines."""
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        shutil.copy(fetch(MODEL, None, f"{name}.json"), Path(folder, f"{name}.json"))
    edit_json(Path(folder, "config.json"), max_position_embeddings=context)
