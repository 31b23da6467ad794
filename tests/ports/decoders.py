"""A small decoder, with a port for numpy or JAX and one in torch. `slip` plants a fault in one layer."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

WORDS, WIDTH, INNER, HEADS, LAYERS = 50, 32, 48, 4, 3
SIZE = WIDTH // HEADS


def checkpoint():
    draw = np.random.RandomState(0).standard_normal
    shapes = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {"up": (INNER, WIDTH), "down": (WIDTH, INNER)}
    weights = {"table.weight": draw((WORDS, WIDTH)), "head.weight": draw((WORDS, WIDTH)) / 6}
    for layer in range(LAYERS):
        for name, shape in shapes.items():
            at = f"blocks.{layer}.{'attention' if len(name) == 1 else 'mlp'}.{name}"
            weights |= {f"{at}.weight": draw(shape) / shape[1] ** 0.5, f"{at}.bias": draw(shape[0]) / 8}
        weights |= {f"blocks.{layer}.{name}.weight": 1 + draw(WIDTH) / 5 for name in ("first", "second")}
    return {name: values.astype("float32") for name, values in weights.items()}


def tokens(samples=2, length=12):
    return torch.tensor(np.random.RandomState(1).randint(WORDS, size=(samples, length)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in "qkvo")

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.o(
            functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, INNER), nn.SiLU(), nn.Linear(INNER, WIDTH)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention = nn.RMSNorm(WIDTH, 1e-5), Attention()
        self.second, self.mlp = nn.RMSNorm(WIDTH, 1e-5), Mlp()

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.load_state_dict({name: torch.tensor(values) for name, values in checkpoint().items()})

    def forward(self, input_ids, attention_mask=None):
        """The padding is at the end, so the causal mask covers it."""
        return {"logits": self.head(self.blocks(self.table(input_ids)))}


def forward(xp, weights, ids, slip=None, layer=1, keep=lambda name, values: values):
    """The tokens lie in one row, and q, k and v are one product. `keep` gets each value's true name."""

    def norm(x, name, epsilon=1e-5):
        return keep(name, x / xp.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weights[f"{name}.weight"])

    def linear(x, name, is_transposed=False):
        matrix = weights[f"{name}.weight"]
        return keep(name, keep(None, x @ (matrix if is_transposed else matrix.T)) + weights[f"{name}.bias"])

    samples, length = ids.shape
    x = keep("table", weights["table.weight"][ids.reshape(-1)])
    for number in range(LAYERS):
        at, here = f"blocks.{number}", slip if number == layer else None
        matrix, bias = (
            xp.concatenate([weights[f"{at}.attention.{n}.{part}"] for n in "qkv"])
            for part in ("weight", "bias")
        )
        fused = keep("qkv", norm(x, f"{at}.first") @ matrix.T + bias)
        q, k, v = fused.reshape(samples, length, 3, HEADS, SIZE).transpose(2, 0, 3, 1, 4)
        scores = q @ k.transpose(0, 1, 3, 2) * (SIZE**-0.5 * (1.001 if here == "scale" else 1))
        shares = xp.exp(scores) * np.tri(length, k=int(here == "mask"), dtype="float32")
        mixed = keep("mixed", keep(None, shares / shares.sum(-1, keepdims=True)) @ v)
        x = x + linear(
            mixed.transpose(0, 2, 1, 3).reshape(-1, WIDTH), f"{at}.attention.o", here == "transposed"
        )
        up = linear(norm(x, f"{at}.second", 1e-2 if here == "epsilon" else 1e-5), f"{at}.mlp.up")
        up = up.astype("float16").astype("float32") if here == "float16" else up
        slope = 1.702 if here == "activation" else 1
        x = keep(at, x + linear(keep(f"{at}.mlp.act", up / (1 + xp.exp(-slope * up))), f"{at}.mlp.down"))
    return keep("head", (x @ weights["head.weight"].T).reshape(samples, length, WORDS))


# By slip, the original's module that holds it.
PLACES = {
    "scale": "attention",
    "mask": "attention",
    "transposed": "attention.o",
    "epsilon": "second",
    "activation": "mlp.act",
}


def dumped(ids=None, is_wanted=lambda name: True, **slip):
    """Each value that the port computes, with the original's name for it if it has one."""
    kept = []

    def keep(name, values):
        kept.extend([(name, values)] if is_wanted(name) else [])
        return values

    forward(np, checkpoint(), (tokens() if ids is None else ids).numpy(), keep=keep, **slip)
    return kept


class Mixer(nn.Module):
    """q, k and v are fused, head by head."""

    def __init__(self, original, slip):
        super().__init__()
        self.slip, self.wqkv, self.wo = slip, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        for name in ("weight", "bias"):
            parts = [
                getattr(each, name).unflatten(0, (HEADS, -1)) for each in (original.q, original.k, original.v)
            ]
            setattr(self.wqkv, name, nn.Parameter(torch.stack(parts, 1).flatten(0, 2)))
        self.wo.weight = nn.Parameter(
            original.o.weight.T.clone() if slip == "transposed" else original.o.weight.clone()
        )
        self.wo.bias = nn.Parameter(original.o.bias.clone())

    def forward(self, x):
        q, k, v = self.wqkv(x).unflatten(-1, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        scale = SIZE**-0.5 * (1.001 if self.slip == "scale" else 1)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.slip != "mask", scale=scale)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class Columns(nn.Module):
    """A linear layer whose weight is stored transposed."""

    def __init__(self, original, is_half_frozen=False):
        super().__init__()
        self.kernel, self.shift = nn.Parameter(original.weight.T.clone()), nn.Parameter(original.bias.clone())
        self.is_half_frozen = is_half_frozen

    def forward(self, x):
        kernel = (self.kernel + self.kernel.detach()) / 2 if self.is_half_frozen else self.kernel
        return x @ kernel + self.shift


class Swish(nn.Module):
    def __init__(self, slip):
        super().__init__()
        self.slip = slip

    def forward(self, x):
        gate = (x * (1.702 if self.slip == "activation" else 1)).sigmoid()
        return x * (gate.detach() if self.slip == "gradient" else gate)


class Stage(nn.Module):
    def __init__(self, original, slip):
        super().__init__()
        self.before, self.mixer, self.between = (
            original.first,
            Mixer(original.attention, slip),
            original.second,
        )
        self.between.eps = 1e-2 if slip == "epsilon" else 1e-5
        mlp = original.mlp
        self.feed = nn.Sequential(Columns(mlp.up, slip == "weight_gradient"), Swish(slip), Columns(mlp.down))

    def forward(self, x):
        x = x + self.mixer(self.before(x))
        return x + self.feed(self.between(x))


class TorchPort(nn.Module):
    def __init__(self, slip=None, layer=1):
        super().__init__()
        original = Original()
        self.words, self.scores = original.table, original.head
        self.stages = nn.Sequential(
            *(Stage(each, slip if n == layer else None) for n, each in enumerate(original.blocks))
        )

    def forward(self, ids):
        return self.scores(self.stages(self.words(ids)))
