"""Small random embedders and rerankers, saved by transformers and sentence-transformers."""

import json

import torch
import transformers

from support.checkpoints import TINY_VOCAB_SIZE, sentencepiece_tokenizer


def save_pooler(folder, model_type, head="AutoModel", pooling=None, **changes):
    sizes = {"hidden_size": 52, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes |= {"intermediate_size": 70, "max_position_embeddings": 130, "initializer_range": 0.2}
    if model_type == "qwen3":
        sizes |= {"num_key_value_heads": 2, "head_dim": 32}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=TINY_VOCAB_SIZE, num_labels=1, pad_token_id=0, **sizes | changes
    )
    torch.manual_seed(0)
    model = getattr(transformers, head).from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(folder)
    tokenizer = sentencepiece_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template, tokenizer.model_max_length = "<unk>", None, 128
    tokenizer.save_pretrained(folder)
    if pooling:
        (folder / "1").mkdir()
        settings = {"word_embedding_dimension": 52, f"pooling_mode_{pooling}": True}
        (folder / "1/config.json").write_text(json.dumps(settings))
        modules = [
            {
                "idx": index,
                "name": str(index),
                "path": path,
                "type": f"sentence_transformers.models.{kind}",
            }
            for index, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1")])
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
    return folder
