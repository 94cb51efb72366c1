"""Architectures from `transformers` with random weights and inputs, as steps that a CUDA graph can hold.

`forward(prepare)` passes each of its regions through `prepare`, which may compile it.
"""

import torch
from torch import nn
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM, Qwen3Config, Qwen3ForCausalLM

CONTEXT, PREFILL_TOKENS = 256, 2048
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_TINY = (64, 128, 3, 4, 256)


class LayerCache(nn.Module):
    """A full static cache, whose last place takes the new token."""

    def __init__(self, batch, config):
        super().__init__()
        shape = batch, config.num_key_value_heads, CONTEXT, config.head_dim
        self.keys, self.values = nn.Buffer(torch.randn(shape)), nn.Buffer(torch.randn(shape))
        self.place = nn.Buffer(torch.tensor([CONTEXT - 1]))

    def update(self, keys, values, _layer):
        return self.keys.index_copy_(2, self.place, keys), self.values.index_copy_(2, self.place, values)


def embed(model, tokens, positions):
    hidden = model.embed_tokens(tokens)
    return hidden, model.rotary_emb(hidden, positions)


def decoder_layer(layer, hidden, rotation, cache):
    return layer(hidden, position_embeddings=rotation, past_key_values=cache)


def head(model, hidden):
    return model.lm_head(model.model.norm(hidden))


def bert_embed(embeddings, tokens):
    return embeddings(tokens)


def bert_layer(layer, hidden):
    return layer(hidden)


class Decode(nn.Module):
    def __init__(self, model, batch):
        super().__init__()
        self.model = model
        self.caches = nn.ModuleList(LayerCache(batch, model.config) for _ in model.model.layers)
        self.tokens = nn.Buffer(torch.randint(model.config.vocab_size, (batch, 1)))
        self.positions = nn.Buffer(torch.tensor([[CONTEXT - 1]]))

    def forward(self, prepare):
        hidden, rotation = prepare(embed)(self.model.model, self.tokens, self.positions)
        for layer, cache in zip(self.model.model.layers, self.caches, strict=True):
            hidden = prepare(decoder_layer)(layer, hidden, rotation, cache)
        return prepare(head)(self.model, hidden)


class Prefill(nn.Module):
    def __init__(self, model, tokens):
        super().__init__()
        self.layer, hidden = model.model.layers[0], torch.randn(1, tokens, model.config.hidden_size)
        rotation = model.model.rotary_emb(hidden, torch.arange(tokens)[None])
        self.hidden, self.cos, self.sin = map(nn.Buffer, (hidden, *rotation))

    def forward(self, prepare):
        return prepare(decoder_layer)(self.layer, self.hidden, (self.cos, self.sin), None)


class Encode(nn.Module):
    def __init__(self, model, batch, length):
        super().__init__()
        self.model, self.tokens = model, nn.Buffer(torch.randint(model.config.vocab_size, (batch, length)))

    def forward(self, prepare):
        hidden = prepare(bert_embed)(self.model.embeddings, self.tokens)
        for layer in self.model.encoder.layer:
            hidden = prepare(bert_layer)(layer, hidden)
        return hidden


def make_case(name, tiny):
    def config(kind, sizes, **others):
        if tiny and others:
            others = {"num_key_value_heads": 2, "head_dim": 16}
        sizes = dict(zip(_SIZES, _TINY if tiny else sizes, strict=True))
        return kind(**sizes, **others, tie_word_embeddings=True, attn_implementation="sdpa")

    architecture, _, batch = name.partition("-b")
    if architecture == "smollm2":
        smollm2 = config(LlamaConfig, (576, 1536, 30, 9, 49152), num_key_value_heads=3, head_dim=64)
        return Decode(LlamaForCausalLM(smollm2), int(batch))
    if architecture == "qwen3":
        qwen3 = config(Qwen3Config, (1024, 3072, 28, 16, 151936), num_key_value_heads=8, head_dim=128)
        return Decode(Qwen3ForCausalLM(qwen3), int(batch))
    if architecture == "bert":
        return Encode(BertModel(config(BertConfig, (768, 3072, 12, 12, 30522)), False), 8, 128)
    # Only the layer is run, so the vocabulary is small.
    llama = config(LlamaConfig, (4096, 14336, 1, 32, 256), num_key_value_heads=8, head_dim=128)
    return Prefill(LlamaForCausalLM(llama), 32 if tiny else PREFILL_TOKENS)
