"""The logits of attention on a sample of queries, whether it is written out or fused."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from actlab.capture.padding import Mask
from actlab.capture.passes import Call
from actlab.capture.provenance import Origin
from actlab.measure.heads import reduce_heads

EXAMPLES, QUERIES = 4, 32
PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "einsum"})
FUSED = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})

_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)


def is_softmax(call: Call, origin: Origin | None) -> bool:
    """Whether it is a softmax over the last axis of a product of two signals."""
    if call.name != "softmax" or not (origin and origin.made_by & PRODUCTS) or call.result.ndim < 3:
        return False
    return call.kwargs.get("dim", (*call.args[1:], -1)[0]) in (-1, call.result.ndim - 1)


def reduce(call: Call, examples: int, mask: Mask | None) -> Tensor:
    """The fields of `HeadStats`, for such a softmax or a call of one of FUSED."""
    if call.name == "softmax":
        return _softmax(call.args[0] if call.args else call.kwargs["input"], examples, mask)
    if call.name == "scaled_dot_product_attention":
        return _dot_product(mask, *call.args, **call.kwargs)
    return _multi_head(_MULTI_HEAD.bind(*call.args, **call.kwargs).arguments, mask)


def _softmax(scores: Tensor, examples: int, mask: Mask | None) -> Tensor:
    """Scores of three axes have their heads among the examples."""
    if scores.ndim == 3:
        whole = examples and len(scores) % examples == 0
        scores = scores.unflatten(0, (examples if whole else len(scores), -1))
    scores = scores.detach().flatten(1, -3)
    return reduce_heads(_sample(scores).float(), _real(mask, scores))


def _multi_head(given: dict[str, Any], mask: Mask | None) -> Tensor:
    size, heads, bias = given["embed_dim_to_check"], given["num_heads"], given["in_proj_bias"]
    packed = given["in_proj_weight"]
    weights = (
        (given["q_proj_weight"], given["k_proj_weight"]) if packed is None else packed.split(size)
    )
    query, key = (  # from (positions, examples, size)
        functional.linear(x.detach().float(), weight.float(), None if b is None else b.float())
        .view(len(x), -1, heads, size // heads)
        .permute(1, 2, 0, 3)
        for x, weight, b in zip(
            (given["query"], given["key"]),
            weights,
            (None, None) if bias is None else bias.split(size),
            strict=False,
        )
    )
    added = None
    if (pairs := given.get("attn_mask")) is not None:
        added = _additive(pairs, barred=True)
        added = added.view(-1, heads, *pairs.shape[1:]) if pairs.ndim == 3 else added
    if (keys := given.get("key_padding_mask")) is not None:
        keys = _additive(keys, barred=True).view(-1, 1, 1, keys.shape[-1])
        added = keys if added is None else added + keys
    return _dot_product(mask, query, key, attn_mask=added)


def _dot_product(
    mask: Mask | None,
    query: Tensor,
    key: Tensor,
    value: Any = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes the arguments of `scaled_dot_product_attention`."""
    query, key = _with_heads(query), _with_heads(key)
    shape = (*query.shape[:3], key.shape[2])
    keys = key.expand(len(query), *key.shape[1:])[_some(len(query), EXAMPLES)].float()
    keys = keys.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    logits = _sample(query).float() @ keys.mT * (scale or 1 / math.sqrt(query.shape[-1]))
    if attn_mask is not None:
        pairs = (
            _with_heads(attn_mask) if attn_mask.ndim > 3 or shape[1] == 1 else attn_mask.detach()
        )
        logits += _additive(_sample(pairs.expand(shape)), barred=False)
    if is_causal:
        places = torch.arange(max(shape[2:]), device=logits.device)
        later = places[: shape[3]] > places[: shape[2], None][_some(shape[2], QUERIES)]
        logits.masked_fill_(later, -torch.inf)
    return reduce_heads(logits, _real(mask, query))


def _with_heads(tensor: Tensor) -> Tensor:
    """(examples, heads, positions, size)."""
    tensor = tensor.detach()
    return tensor.flatten(1, -3) if tensor.ndim > 3 else tensor.reshape(-1, 1, *tensor.shape[-2:])


def _additive(mask: Tensor, *, barred: bool) -> Tensor:
    """`barred` is what a mask of booleans holds where attention may not go."""
    return (
        mask.float() if mask.is_floating_point() else torch.where(mask == barred, -torch.inf, 0.0)
    )


def _some(length: int, most: int) -> slice:
    """Evenly spaced, up to the last."""
    stride = -(-length // most)
    return slice((length - 1) % stride, None, stride)


def _sample(tensor: Tensor) -> Tensor:
    return tensor[_some(len(tensor), EXAMPLES), :, _some(tensor.shape[2], QUERIES)]


def _real(mask: Mask | None, queries: Tensor) -> Tensor | None:
    if mask is None or mask.real.shape != (len(queries), queries.shape[2]):
        return None
    return _sample(mask.real[:, None])[:, 0].to(queries.device)
