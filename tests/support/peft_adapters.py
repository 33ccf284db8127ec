"""Random LoRA adapters, saved by peft."""

import copy
import re

import torch
from peft import LoraConfig, get_peft_model

from tailrace_workers.protocol.adapters.checkpoint import describe_adapter


def linear_layers(model):
    """A pattern for all but the output head and the routers."""
    names = [
        re.escape(name)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not re.search(r"lm_head|router|\.gate$", name)
    ]
    return "|".join(names)


def save_adapter(folder, base, seed=0, strength=0.05, **options):
    """Returns a copy of the transformers model `base`, with the adapter merged in."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": linear_layers(base)} | options
    model = get_peft_model(copy.deepcopy(base), LoraConfig(task_type="CAUSAL_LM", **options))
    for name, tensor in model.named_parameters():
        if "lora_B" in name:  # It starts as zeros.
            tensor.data.normal_(0, strength)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.merge_and_unload().eval()


def described(folder, config):
    return describe_adapter(str(folder), config.shape, config.max_lora_rank)
