"""Transformers and recurrent networks."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ViT(nn.Module):
    def __init__(self, dropout: float = 0) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, 24, 4, stride=4)
        self.cls = nn.Parameter(torch.zeros(1, 1, 24))
        self.pos = nn.Parameter(0.3 * torch.randn(1, 5, 24))
        self.block = nn.TransformerEncoderLayer(
            24, 2, 48, dropout, "gelu", batch_first=True, norm_first=True
        )
        self.head = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 10))

    def forward(self, x: Tensor) -> Tensor:
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls.expand(len(x), -1, -1), x], 1) + self.pos
        return self.head(self.block(x)[:, 0])


class CausalAttention(nn.Module):
    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.register_buffer("future", torch.ones(length, length).triu(1).bool())

    def forward(self, x: Tensor) -> Tensor:
        scores = self.query(x) @ self.key(x).transpose(-2, -1) / math.sqrt(x.size(-1))
        return F.softmax(scores.masked_fill(self.future, -math.inf), dim=-1) @ self.value(x)


class TinyGPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte = nn.Embedding(12, 24)
        self.wpe = nn.Embedding(8, 24)
        self.ln_1 = nn.LayerNorm(24)
        self.attn = CausalAttention(24, 8)
        self.ln_2 = nn.LayerNorm(24)
        self.mlp = nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24))
        self.lm_head = nn.Linear(24, 6)

    def forward(self, idx: Tensor) -> Tensor:
        x = self.wte(idx) + self.wpe(torch.arange(idx.size(1)))
        x = x + self.attn(self.ln_1(x))
        return self.lm_head(x + self.mlp(self.ln_2(x)))


class ReviewEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(12, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.classifier = nn.Linear(16, 1)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        x = self.encoder(self.embedding(input_ids), src_key_padding_mask=~attention_mask)
        keep = attention_mask.unsqueeze(-1)
        return self.classifier((x * keep).sum(1) / keep.sum(1))


class SeriesAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(1, 16)
        self.position = nn.Parameter(torch.randn(8, 16))
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.norm = nn.LayerNorm(16)
        self.head = nn.Sequential(nn.Linear(16, 32), nn.ReLU(inplace=True), nn.Linear(32, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x) + self.position
        last = x[:, -1:]
        return self.head(self.norm(last + self.attention(last, x, x)[0]).squeeze(1))


class Elman(nn.Module):
    def __init__(self, act: Callable[[Tensor], Tensor] = torch.tanh) -> None:
        super().__init__()
        self.i2h = nn.Linear(8, 48)
        self.h2h = nn.Linear(48, 48)
        self.h2o = nn.Linear(48, 10)
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        hidden = x.new_zeros(len(x), 48)
        for row in x.unbind(1):
            hidden = self.act(self.i2h(row) + self.h2h(hidden))
        return self.h2o(hidden)


class ToneGRU(nn.Module):
    def __init__(self, softmax: bool = False) -> None:
        super().__init__()
        self.gru = nn.GRU(4, 24, batch_first=True)
        self.fc = nn.Linear(24, 4)
        self.softmax = softmax

    def forward(self, x: Tensor) -> Tensor:
        _, hidden = self.gru(x)
        logits = self.fc(hidden[-1])
        return logits.softmax(-1) if self.softmax else logits


class BiLSTMTagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(12, 12, padding_idx=0)
        self.lstm = nn.LSTM(12, 16, batch_first=True, bidirectional=True)
        self.hidden2tag = nn.Linear(32, 6)

    def forward(self, x: Tensor) -> Tensor:
        return self.hidden2tag(self.lstm(self.embedding(x))[0]).permute(0, 2, 1)


class StackedRNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.RNN(1, 24, num_layers=2, nonlinearity="relu", batch_first=True)
        self.linear = nn.Linear(24, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.rnn(x)[1][-1])


class GatedCell(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(inputs + width, width)
        self.candidate = nn.Linear(inputs + width, width)

    def forward(self, x: Tensor, hidden: Tensor) -> Tensor:
        joined = torch.cat([x, hidden], 1)
        update = self.gate(joined).sigmoid()
        return (1 - update) * hidden + update * self.candidate(joined).tanh()


class Recall(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(12, 12)
        self.cell = GatedCell(12, 32)
        self.decode = nn.Linear(32, 12)

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.zeros(len(x), 32)
        for word in self.embed(x).unbind(1):
            hidden = self.cell(word, hidden)
        return self.decode(hidden)


def as_encoding(x: Tensor, y: Tensor) -> dict[str, Tensor]:
    return {"input_ids": x, "attention_mask": x != 0, "labels": y}


def review_step(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    logits = model(batch["input_ids"], batch["attention_mask"])
    return F.binary_cross_entropy_with_logits(logits, batch["labels"])


def review_logits(model: nn.Module, x: Tensor) -> Tensor:
    return model(x, x != 0)


def with_mask(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x, y.clamp(min=0), (x != 0).float()


def tagging_step(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    words, tags, mask = batch
    return (F.cross_entropy(model(words), tags, reduction="none") * mask).sum() / mask.sum()
