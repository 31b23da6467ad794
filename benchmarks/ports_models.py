"""Ports of ports_originals.py, with a place for each slip. Also a model file for `model=jax`.

They have their own names, weights as [in, out], fused q/k/v, rotary pairs side by side and channels last.
"""

import numpy as np
import ports_ops as ops
import torch
from ports_originals import HEADS, KEY_HEADS, LAYERS, WIDTH
from torch import nn

HEAD = WIDTH // HEADS
ONLY_IN_GRADIENT = ("statistics_detached", "gate_detached", "keys_detached")
ONLY_AT_PADDING = ("padding_not_masked", "mask_too_weak")  # so a sample that runs alone is right


class Plan:
    """The original's weights, and the slips to make, each as (its name, the original's module)."""

    def __init__(self, weights, slips=(), folds=False):
        self.weights, self.slips, self.folds = weights, {tuple(slip) for slip in slips}, folds
        self.sites = {}  # for each slip that could be made: its part, and the original's modules that hold it
        self.seen = lambda part, label, x: None


class Part(nn.Module):
    """`home` is the original's module that does the same work."""

    def __init__(self, plan, home):
        super().__init__()
        self.plan, self.home = plan, home

    def slips(self, name, *holders):
        self.plan.sites[name, self.home] = self, holders or (self.home,)
        return (name, self.home) in self.plan.slips

    def weight(self, name):
        return self.plan.weights.get(f"{self.home}.{name}")

    def keep(self, **weights):
        for name, values in weights.items():
            setattr(self, name, None if values is None else nn.Parameter(values.clone().contiguous()))

    def seen(self, label, x):
        self.plan.seen(self, label, x)
        return x


class Dense(Part):
    def __init__(self, plan, home):
        super().__init__(plan, home)
        matrix, bias = self.weight("weight"), self.weight("bias")
        is_left = len(matrix) == len(matrix.T) and self.slips("weight_transposed")
        matrix = matrix.half().to(matrix) if self.slips("weight_through_float16") else matrix
        self.keep(kernel=matrix if is_left else matrix.T, shift=bias)

    def forward(self, x):
        x = x @ self.kernel
        return x if self.shift is None or self.slips("bias_dropped") else x + self.shift


class Lookup(Part):
    def __init__(self, plan, home, slip):
        super().__init__(plan, home)
        self.keep(rows=self.weight("weight"))
        self.slip = slip

    def forward(self, numbers):
        if self.slip == "embedding_scaled":
            return self.rows[numbers] * WIDTH**0.5 if self.slips(self.slip) else self.rows[numbers]
        return self.rows[numbers + 1 if self.slips(self.slip) else numbers]


class Norm(Part):
    def __init__(self, plan, home):
        super().__init__(plan, home)
        self.keep(gain=self.weight("weight"), shift=self.weight("bias"))

    def forward(self, x):
        is_rms = self.shift is None
        if is_rms == self.slips("other_kind_of_norm"):
            x = x - x.mean(-1)[..., None]
        square = (x * x).mean(-1)[..., None]
        square = square * (WIDTH / (WIDTH - 1)) if self.slips("unbiased_variance") else square
        square = ops.frozen(square) if self.slips("statistics_detached") else square
        epsilon = 1e-5 if self.slips("epsilon") else 1e-6 if is_rms else 1e-12
        epsilon = 1e-3 if self.slips("epsilon_of_keras") else epsilon
        x = x * (square + epsilon) ** -0.5 * (1 + self.gain if self.slips("gain_plus_one") else self.gain)
        return x if is_rms or self.slips("bias_dropped") else x + self.shift


class Activation(Part):
    def __init__(self, plan, home, kind):
        super().__init__(plan, home)
        self.kind = kind

    def forward(self, x):
        if self.kind == "relu":
            return x if self.slips("activation_dropped") else ops.relu(x, 0.01 * self.slips("leaky_relu"))
        if self.slips("other_activation"):
            return ops.relu(x, 0.0)
        if self.slips("quick_gelu"):
            gate = ops.sigmoid(1.702 * x)
        elif self.kind == "silu":
            gate = ops.sigmoid(x)
        elif self.slips("tanh_gelu"):
            gate = 0.5 + 0.5 * ops.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))
        else:
            gate = 0.5 + 0.5 * ops.erf(x * 0.5**0.5)
        return x * (ops.frozen(gate) if self.slips("gate_detached") else gate)


class Fused(Part):
    def __init__(self, plan, home, names, is_rotary):
        super().__init__(plan, home)
        homes = [f"{home}.{name}" for name in names]
        if self.slips("keys_and_values_swapped", home, *homes[1:]):
            names = names[0], names[2], names[1]
        q, k, v = (self.weight(f"{name}.weight") for name in names)
        if is_rotary:
            q, k = (each.view(-1, 2, HEAD // 2, WIDTH).transpose(1, 2).flatten(0, 2) for each in (q, k))
        biases = [] if is_rotary else [self.weight(f"{name}.bias") for name in names]
        if biases and self.slips("query_bias_dropped", homes[0]):
            biases[0] = 0 * biases[0]
        self.keep(kernel=torch.cat([q, k, v]).T, shift=torch.cat(biases) if biases else None)

    def forward(self, x):
        return x @ self.kernel if self.shift is None else x @ self.kernel + self.shift


class Mixer(Part):
    def __init__(self, plan, home, names, out, is_decoder):
        super().__init__(plan, home)
        self.is_decoder = is_decoder
        self.into, self.back = Fused(plan, home, names, is_decoder), Dense(plan, out)

    def turned(self, x, start=0):
        base = 5e5 if self.slips("rotary_base") else 10001.0 if self.slips("rotary_base_by_one") else 1e4
        angles = (start + np.arange(int(x.shape[2])))[:, None] * base ** -(np.arange(0, HEAD, 2) / HEAD)
        cos, sin = ops.like(x, np.cos(angles)), ops.like(x, np.sin(angles))
        sin = -sin if self.slips("rotary_sign") else sin
        if self.slips("rotary_layout"):
            a, b = x[..., : HEAD // 2], x[..., HEAD // 2 :]
        else:
            a, b = x[..., ::2], x[..., 1::2]
        return ops.joined([(a * cos - b * sin)[..., None], (a * sin + b * cos)[..., None]], -1).reshape(
            x.shape
        )

    def forward(self, x, mask):
        samples, length = map(int, x.shape[:2])
        heads = ops.swapped(self.into(x).reshape(samples, length, -1, HEAD), 1, 2)
        shared = KEY_HEADS if self.is_decoder else HEADS
        q, k, v = heads[:, :HEADS], heads[:, HEADS:-shared], heads[:, -shared:]
        hidden = np.zeros((length, length))
        if self.is_decoder:
            q = self.seen("q", self.turned(q, int(self.slips("query_position_off_by_one"))))
            k = self.seen("k", self.turned(k))
            heads = np.arange(HEADS)
            order = heads % shared if self.slips("key_heads_tiled") else heads // (HEADS // shared)
            k, v = k[:, order.tolist()], v[:, order.tolist()]
            hidden = 1 - np.tri(length, k=int(self.slips("sees_next_token")))
        elif self.slips("causal_mask"):
            hidden = 1 - np.tri(length)
        hidden = hidden + np.tri(length, k=-8) if self.slips("sliding_window") else hidden
        scale = WIDTH**-0.5 if self.slips("scale_by_width") else HEAD**-0.5
        scale = round(scale, 3) if self.slips("scale_rounded") else scale
        scores = q @ ops.swapped(ops.frozen(k) if self.slips("keys_detached") else k, 2, 3) * scale
        scores = 50 * ops.tanh(scores / 50) if self.slips("scores_capped") else scores
        scores = scores + ops.like(x, -1e9 * hidden)
        if mask is not None and not self.slips("padding_not_masked"):
            depth = 10 if self.slips("mask_too_weak") else 1e9
            scores = scores + (ops.like(x, mask)[:, None, None] - 1) * depth
        mixed = self.seen("shares", ops.softmax(scores, -1)) @ v
        mixed = mixed if self.slips("heads_not_moved_back") else ops.swapped(mixed, 1, 2)
        return self.back(self.seen("mixed", mixed.reshape(samples, length, WIDTH)))


class Gated(Part):
    def __init__(self, plan, home):
        super().__init__(plan, home)
        gate, up = f"{home}.gate_proj", f"{home}.up_proj"
        gate, up = (up, gate) if self.slips("gate_and_up_swapped", home, gate, up) else (gate, up)
        self.w1, self.w3, self.w2 = Dense(plan, gate), Dense(plan, up), Dense(plan, f"{home}.down_proj")
        self.bend = Activation(plan, f"{home}.act_fn", "silu")

    def forward(self, x):
        return self.w2(self.seen("product", self.bend(self.w1(x)) * self.w3(x)))


class DecoderStage(Part):
    def __init__(self, plan, home):
        super().__init__(plan, home)
        self.n1, self.n2 = (Norm(plan, f"{home}.{at}_layernorm") for at in ("input", "post_attention"))
        at = f"{home}.self_attn"
        self.mix = Mixer(plan, at, ("q_proj", "k_proj", "v_proj"), f"{at}.o_proj", True)
        self.feed = Gated(plan, f"{home}.mlp")

    def forward(self, x, mask):
        normed = self.n1(x)
        middle = self.seen(
            "sum", (normed if self.slips("residual_after_norm") else x) + self.mix(normed, mask)
        )
        fed = self.feed(self.n2(x if self.slips("parallel_residual") else middle))
        return fed if self.slips("residual_dropped") else middle + fed


class EncoderStage(Part):
    def __init__(self, plan, home):
        super().__init__(plan, home)
        at = f"{home}.attention"
        self.mix = Mixer(plan, f"{at}.self", ("query", "key", "value"), f"{at}.output.dense", False)
        self.n1, self.n2 = Norm(plan, f"{at}.output.LayerNorm"), Norm(plan, f"{home}.output.LayerNorm")
        self.w1, self.w2 = Dense(plan, f"{home}.intermediate.dense"), Dense(plan, f"{home}.output.dense")
        self.bend = Activation(plan, f"{home}.intermediate.intermediate_act_fn", "gelu")

    def forward(self, x, mask):
        mixed, is_dropped = self.mix(x, mask), self.slips("residual_dropped", f"{self.home}.attention.output")
        total = self.seen("sum", mixed if is_dropped else x + mixed)
        x = self.n1(total)
        kept = total if self.slips("residual_before_norm", f"{self.home}.output") else x
        return self.n2(self.seen("second_sum", kept + self.w2(self.bend(self.w1(x)))))


class EncoderEntry(Part):
    def __init__(self, plan, home):
        super().__init__(plan, home)
        self.words = Lookup(plan, f"{home}.word_embeddings", "embedding_scaled")
        self.places = Lookup(plan, f"{home}.position_embeddings", "positions_from_one")
        self.kinds = Lookup(plan, f"{home}.token_type_embeddings", "other_token_type")
        self.n = Norm(plan, f"{home}.LayerNorm")

    def forward(self, tokens):
        places = np.arange(int(tokens.shape[1]))[None]
        places = torch.from_numpy(places) if torch.is_tensor(tokens) else places
        return self.n(self.seen("sum", self.words(tokens) + self.places(places) + self.kinds(0 * tokens)))


class EncoderExit(Part):
    def __init__(self, plan, home):
        super().__init__(plan, home)
        self.w = Dense(plan, f"{home}.dense")

    def forward(self, x):
        return ops.tanh(self.w(self.seen("first", x[:, int(self.slips("second_token_pooled"))])))


class DecoderExit(Part):
    def __init__(self, plan, home):
        super().__init__(plan, home)
        self.n, self.w = Norm(plan, "model.norm"), Dense(plan, "lm_head")

    def forward(self, x):
        return self.w(self.n(x))


class Filter(Part):
    def __init__(self, plan, home, stride):
        super().__init__(plan, home)
        kernel, self.stride = self.weight("weight").permute(2, 3, 1, 0), stride
        kernel = kernel.transpose(0, 1) if self.slips("height_and_width_swapped") else kernel
        kernel = kernel.flip(0, 1) if self.slips("kernel_flipped") else kernel
        is_square = kernel.shape[2] == kernel.shape[3]
        self.keep(kernel=kernel.transpose(2, 3) if is_square and self.slips("weight_transposed") else kernel)

    def forward(self, x):
        edge = int(self.kernel.shape[0]) // 2
        late = int(self.stride > 1 and self.slips("padding_of_tensorflow" if edge else "stride_starts_late"))
        mode = "reflect" if edge and self.slips("padding_reflected") else "constant"
        x = ops.padded(x, edge - late, edge + late, mode) if edge else x[:, late:, late:]
        return ops.convolved(x, self.kernel, self.stride)


class Whiten(Part):
    def __init__(self, plan, home):
        super().__init__(plan, home)
        self.keep(gain=self.weight("weight"), shift=self.weight("bias"))
        for name, source in {"centre": "running_mean", "spread": "running_var"}.items():
            self.register_buffer(name, self.weight(source).clone())

    def factors(self, like):
        centre, spread = ops.like(like, self.centre), ops.like(like, self.spread)
        spread = spread + (1e-3 if self.slips("epsilon_of_keras") else 0 if self.slips("epsilon") else 1e-5)
        gain = self.gain / (spread if self.slips("root_dropped") else spread**0.5)
        shift = 0 * self.shift if self.slips("bias_dropped") else self.shift
        return gain, shift - centre * (1 if self.slips("mean_not_scaled") else gain)

    def forward(self, x):
        gain, shift = self.factors(x)
        return x * gain + shift


class Unit(Part):
    """A convolution and its BatchNorm. Once they are folded, a slip in either is a slip in both."""

    def __init__(self, plan, conv, norm, stride=1):
        super().__init__(plan, conv.rpartition(".")[0])
        self.filter, self.whiten = Filter(plan, conv, stride), Whiten(plan, norm)
        if plan.folds:
            gain, shift = self.whiten.factors(self.filter.kernel)
            self.filter.keep(kernel=(self.filter.kernel * gain).detach())
            self.keep(shift=shift.detach())

    def forward(self, x):
        return self.filter(x) + self.shift if self.plan.folds else self.whiten(self.filter(x))


class ImageEntry(Part):
    def __init__(self, plan, home):
        super().__init__(plan, home)
        self.unit, self.bend = Unit(plan, "conv1", "bn1", 2), Activation(plan, "relu", "relu")

    def forward(self, images):
        x = self.bend(self.unit(ops.swapped(ops.swapped(images, 1, 2), 2, 3)))
        late = int(self.slips("pool_padding_of_tensorflow", "maxpool"))
        return ops.pooled(ops.padded(x, 1 - late, 1 + late, "constant"), 3)


class ImageStage(Part):
    def __init__(self, plan, home, stride):
        super().__init__(plan, home)
        count = 2 if self.weight("conv3.weight") is None else 3
        strides = (
            [1, stride]
            if stride > 1 and self.slips("stride_moved", home, f"{home}.conv1", f"{home}.conv2")
            else [stride]
        )
        self.units = nn.ModuleList(
            Unit(plan, f"{home}.conv{n + 1}", f"{home}.bn{n + 1}", [*strides, 1, 1][n]) for n in range(count)
        )
        self.bend, self.skip = Activation(plan, f"{home}.relu", "relu"), None
        if self.weight("downsample.0.weight") is not None:
            self.skip = Unit(plan, f"{home}.downsample.0", f"{home}.downsample.1", stride)

    def forward(self, x, mask):
        kept = x if self.skip is None else self.skip(x)
        for unit in self.units[:-1]:
            x = self.bend(unit(x))
        x = self.units[-1](x)
        x = ops.relu(x, 0.0) if self.slips("activation_before_sum") else x
        return self.bend(self.seen("sum", x if self.slips("residual_dropped") else x + kept))


class ImageExit(Part):
    def __init__(self, plan, home):
        super().__init__(plan, home)
        self.w = Dense(plan, "fc")

    def forward(self, x):
        x = x.reshape(int(x.shape[0]), -1, int(x.shape[3]))
        return self.w(self.seen("mean", x.sum(1) if self.slips("sum_for_mean", "avgpool") else x.mean(1)))


class Port(nn.Module):
    def __init__(self, name, plan):
        super().__init__()
        self.name, self.plan = name, plan
        if name == "llama":
            self.entry = Lookup(plan, "model.embed_tokens", "embedding_scaled")
            stages, end = (
                [DecoderStage(plan, f"model.layers.{n}") for n in range(LAYERS)],
                DecoderExit(plan, ""),
            )
        elif name == "resnet":
            self.entry = ImageEntry(plan, "")
            stages = [ImageStage(plan, f"layer.{n}", stride) for n, stride in enumerate((1, 2, 1))]
            end = ImageExit(plan, "")
        else:
            self.entry = EncoderEntry(plan, "embeddings")
            stages = [EncoderStage(plan, f"encoder.layer.{n}") for n in range(LAYERS)]
            end = EncoderExit(plan, "pooler")
        self.stages, self.exit = nn.ModuleList(stages), end
        self.eval()

    def forward(self, input_ids=None, attention_mask=None, input=None):
        x = self.entry(input if input_ids is None else input_ids)
        for stage in self.stages:
            x = stage(x, attention_mask)
        return {"states": x, "summary": self.exit(x)} if "bert" in self.name else {"scores": self.exit(x)}


def build(name, weights, slips):
    """The port as a JAX function: its modules only hold the code, and get JAX's arrays for their weights."""
    import jax.numpy as jnp

    port = Port(name, Plan(torch.load(weights), slips))
    arrays = {key: jnp.asarray(weight.detach().numpy()) for key, weight in port.named_parameters()}

    def function(arrays, **batch):
        for key, array in arrays.items():
            owner, _, own = key.rpartition(".")
            port.get_submodule(owner)._parameters[own] = array
        return port(**batch)

    return function, arrays
