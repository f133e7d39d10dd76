"""Small models of many families. Each gives a module, and its inputs for a batch size and a length."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

ARCHITECTURES = {}
TEXT = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


@dataclass(frozen=True)
class Architecture:
    """`inputs(batch, length)` maps each name to its tensor and its dynamic axes."""

    module: nn.Module
    inputs: Callable


def architecture(build):
    ARCHITECTURES[build.__name__] = lambda: Architecture(*build())
    return build


class Positional(nn.Module):
    """A transformers model, with positional inputs and one output."""

    def __init__(self, model, *keywords, **fixed):
        super().__init__()
        self.model, self.keywords, self.fixed = model, keywords, fixed

    def forward(self, *inputs):
        return self.model(**dict(zip(self.keywords, inputs)), **self.fixed)[0]


def eager(config):
    """The newer exporter fails on these models' fused attention."""
    config._attn_implementation = "eager"
    return config


def tokens(batch, length, axis="length"):
    return torch.randint(1, 40, (batch, length)), {0: "batch", 1: axis}


def padded_text(batch, length):
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return {"ids": tokens(batch, length), "mask": (mask.long(), {0: "batch", 1: "length"})}


def images(batch, length):
    return {"image": (torch.randn(batch, 3, 4 * length, 4 * length + 8), {0: "batch", 2: "height", 3: "width"})}


@architecture
def swin():
    config = hf.SwinConfig(image_size=16, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4)
    model = Positional(hf.SwinModel(eager(config), add_pooling_layer=False), "pixel_values")
    return model, lambda batch, _: {"image": (torch.randn(batch, 3, 16, 16), {0: "batch"})}


@architecture
def convnext_v2():
    config = hf.ConvNextV2Config(num_stages=2, hidden_sizes=[8, 12], depths=[1, 1])
    return Positional(hf.ConvNextV2Model(config), "pixel_values"), images


@architecture
def segformer():
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 12], "num_attention_heads": [1, 2]}
    config = hf.SegformerConfig(
        num_encoder_blocks=2, patch_sizes=[7, 3], strides=[4, 2], mlp_ratios=[2, 2], decoder_hidden_size=8, **sizes
    )
    return Positional(hf.SegformerForSemanticSegmentation(config), "pixel_values"), images


@architecture
def t5():
    config = hf.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    model = Positional(hf.T5Model(eager(config)), "input_ids", "attention_mask", "decoder_input_ids", use_cache=False)
    return model, lambda batch, length: {**padded_text(batch, length), "answer": tokens(batch, length - 2, "steps")}


@architecture
def whisper():
    stacks = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stacks.items()}
    specials = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = hf.WhisperConfig(vocab_size=40, num_mel_bins=6, d_model=16, max_source_positions=10, **sizes, **specials)
    keywords = "input_features", "decoder_input_ids", "decoder_attention_mask"
    model = Positional(hf.WhisperModel(config), *keywords, use_cache=False)
    return model, lambda batch, length: {"mel": (torch.randn(batch, 6, 20), {0: "batch"}), **padded_text(batch, length)}


@architecture
def wav2vec2():
    convolutions = {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [5, 3]}
    config = hf.Wav2Vec2Config(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, **convolutions, **TEXT)
    model = Positional(hf.Wav2Vec2ForCTC(config), "input_values")
    return model, lambda batch, length: {"audio": (torch.randn(batch, 11 * length), {0: "batch", 1: "samples"})}


@architecture
def deberta_v2():
    config = hf.DebertaV2Config(relative_attention=True, position_buckets=4, pos_att_type=["p2c", "c2p"], **TEXT)
    return Positional(hf.DebertaV2Model(config), "input_ids", "attention_mask"), padded_text


@architecture
def qwen3():
    """With a recent opset, the newer exporter writes it with Attention, RotaryEmbedding and RMSNormalization."""
    config = hf.Qwen3Config(num_key_value_heads=1, head_dim=8, **TEXT)
    return Positional(hf.Qwen3ForCausalLM(config), "input_ids", "attention_mask", use_cache=False), padded_text


def features(batch, length):
    return {"x": (torch.randn(batch, length, 8), {0: "batch", 1: "length"})}


class SelectiveStateSpace(nn.Module):
    """Mamba-2's layer, in its quadratic form."""

    def __init__(self):
        super().__init__()
        self.expand, self.mix, self.shrink = nn.Linear(8, 26), nn.Conv1d(8, 8, 3, padding=2, groups=8), nn.Linear(8, 8)
        self.log_rate = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        u, gate, b, c, step = self.expand(x).split([8, 8, 4, 4, 2], -1)
        u, step = F.silu(self.mix(u.transpose(1, 2))[..., :-2]).transpose(1, 2), F.softplus(step)
        elapsed = (-step * self.log_rate.exp()).cumsum(1).transpose(1, 2)
        spans = elapsed[..., None] - elapsed[..., None, :]
        decay = spans.masked_fill(torch.ones_like(spans).tril() == 0, -torch.inf).exp()
        heads = u.reshape(x.shape[0], x.shape[1], 2, 4) * step[..., None]
        return self.shrink(torch.einsum("btn,bsn,bhts,bshp->bthp", c, b, decay, heads).flatten(2) * F.silu(gate))


@architecture
def mamba():
    return SelectiveStateSpace(), features


class Experts(nn.Module):
    """Mixtral's routing. No token chooses the last expert, which so gets an empty batch."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 12), nn.GLU(), nn.Linear(6, 8)) for _ in range(4))

    def forward(self, x):
        rows = x.reshape(-1, 8)
        weights, chosen = (self.router(rows) - torch.tensor([0, 0, 0, 50])).softmax(-1).topk(2)
        weights, total = weights / weights.sum(-1, keepdim=True), torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == number)
            result = expert(rows[token]) * weights[token, slot].unsqueeze(1)
            total = total.scatter_add(0, token[:, None].expand(-1, 8), result)
        return total.reshape(x.shape)


@architecture
def mixture_of_experts():
    return Experts(), features


class GraphAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.score = nn.Linear(8, 6), nn.Linear(13, 1)

    def forward(self, nodes, edges):
        h, (source, target) = self.project(nodes), (edges[0], edges[1])
        distance = (h[source] - h[target]).norm(dim=1, keepdim=True)  # Zero on a loop.
        scores = F.leaky_relu(self.score(torch.cat([h[source], h[target], distance], 1))).exp()
        totals = torch.zeros_like(h[:, :1]).scatter_add(0, target[:, None], scores)
        messages, into = h[source] * scores / totals[target], target[:, None].expand(-1, 6)
        return F.normalize(h.scatter_add(0, into, messages)) + h.scatter_reduce(0, into, messages, "amax")


@architecture
def graph_attention():
    def graph(batch, length):
        edges = torch.cat([torch.randint(length, (2, batch * length)), torch.zeros(2, 1, dtype=torch.long)], 1)
        return {"nodes": (torch.randn(length, 8), {0: "nodes"}), "edges": (edges, {1: "edges"})}

    return GraphAttention(), graph


class SpatialTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.look = nn.Sequential(nn.Conv2d(3, 4, 3), nn.InstanceNorm2d(4, affine=True), nn.PReLU(4), nn.AvgPool2d(2))
        self.place = nn.Linear(4, 6)
        self.draw = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3), nn.PixelShuffle(2))

    def forward(self, image):
        theta = self.place(self.look(image).amax((2, 3))).reshape(-1, 2, 3).tanh()
        grid = F.affine_grid(theta, [image.shape[0], 3, 6, 5], align_corners=False)
        glimpse = F.grid_sample(image, grid, padding_mode="border", align_corners=False)
        return F.interpolate(self.draw(glimpse), scale_factor=1.5, mode="bicubic")


@architecture
def spatial_transformer():
    return SpatialTransformer(), images


class DeformableDetector(nn.Module):
    """Deformable DETR's decoder: learned queries sample a feature map, and refine their boxes."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.GroupNorm(2, 8), nn.Hardswish())
        self.queries = nn.Parameter(torch.zeros(1, 5, 8))
        self.anchor, self.offsets, self.weights, self.box = (nn.Linear(8, size) for size in (2, 6, 3, 2))

    def forward(self, image):
        maps, queries = self.backbone(image), self.queries.expand(image.shape[0], -1, -1)
        anchors = self.anchor(queries).sigmoid()
        points = 2 * anchors[:, :, None] - 1 + self.offsets(queries).reshape(-1, 5, 3, 2) / 4
        samples = F.grid_sample(maps, points, align_corners=False)
        found = (samples * self.weights(queries).softmax(-1)[:, None]).sum(-1).transpose(1, 2)
        centres = (self.box(found) + torch.logit(anchors, 1e-5)).sigmoid()
        return (centres[:, :, None] - centres[:, None]).norm(p=3, dim=-1) + found.std(-1, keepdim=True)


@architecture
def deformable_detector():
    return DeformableDetector(), images
