"""A random EAGLE-3 head, made of transformers' Llama modules, and saved in either layout."""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig
from transformers.models.llama import modeling_llama as llama

DRAFT_VOCABULARY = 200


class Head(nn.Module):
    def __init__(self, target, **options):
        super().__init__()
        torch.manual_seed(0)
        self.options = options
        self.config = config = AutoConfig.from_pretrained(target, attn_implementation="eager")
        config.num_hidden_layers, hidden = 1, config.hidden_size

        def norm(width=hidden):
            module = llama.LlamaRMSNorm(width, config.rms_norm_eps)
            module.weight.data.uniform_(0.5, 1.5)
            return module

        self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
        self.input_norm = norm(3 * hidden) if options.get("norm_before_fc") else nn.Identity()
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm, layer.input_layernorm = norm(), norm()
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * hidden, width, bias=False))
            getattr(layer.self_attn, name).weight.data *= 3  # So that attention has a preference.
        self.norm = norm()
        self.lm_head = nn.Linear(hidden, DRAFT_VOCABULARY, bias=False)
        self.target_ids = torch.randperm(config.vocab_size)[:DRAFT_VOCABULARY].sort().values

    def save(self, folder, layout):
        folder.mkdir()
        tensors = self.state_dict() | {"d2t": self.target_ids - torch.arange(DRAFT_VOCABULARY)}
        own, layer = self.options | {"draft_vocab_size": DRAFT_VOCABULARY}, self.config.to_dict()
        if layout == "original":
            del tensors["embed_tokens.weight"]
            config = layer | own | {"architectures": ["LlamaForCausalLMEagle3"]}
        else:
            tensors = {name.replace("midlayer", "layers.0"): t for name, t in tensors.items()}
            config = own | {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    def forward(self, states, next_ids):
        """[tokens, hidden] and [tokens] -> the hidden states and logits of all positions"""
        layer, count = self.midlayer, len(next_ids)
        normed = layer.hidden_norm(states)
        inputs = torch.cat([layer.input_layernorm(self.embed_tokens(next_ids)), normed], -1)[None]
        rope = llama.LlamaRotaryEmbedding(self.config)(inputs, torch.arange(count)[None])
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        residual = normed if self.options.get("norm_before_residual") else states
        residual = residual + layer.self_attn(inputs, rope, mask)[0][0]
        out = residual + layer.mlp(layer.post_attention_layernorm(residual))
        return self.norm(out) if self.options.get("norm_output") else out, self.lm_head(
            self.norm(out)
        )

    @torch.inference_mode()
    def draft_logits(self, oracle, token_ids, count):
        """[count, draft vocabulary], each after the greedy choice from the one before."""
        inputs = oracle(torch.tensor([token_ids[:-1]]), output_hidden_states=True).hidden_states
        layers = len(inputs) - 1
        joined = torch.cat([inputs[index][0] for index in (2, layers // 2, layers - 3)], -1)
        states, next_ids, found = self.fc(self.input_norm(joined)), token_ids[1:], []
        for _ in range(count):
            outputs, logits = self(states, torch.tensor(next_ids))
            found.append(logits[-1])
            states = torch.cat([states, outputs[-1:]])
            next_ids = [*next_ids, int(self.target_ids[logits[-1].argmax()])]
        return torch.stack(found)
