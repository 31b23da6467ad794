"""Prompts from a file, and whether the top token changed."""

import pytest
import torch
from nets import Spoilt
from torch import nn

from parity_runner import compare
from parity_runner.config.validate import checked
from parity_runner.job import run_job
from parity_runner.worker.protocol.schema import Data, Generate, Job, Model

transformers = pytest.importorskip("transformers")

WORDS = ["<end>", "<unknown>", "the", "cat", "sat", "on", "mat", "café"]
PROMPTS = "the cat sat on the mat\n\ncafé cat\nthe mat\n"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A folder as `save_pretrained` leaves it. Like most decoders', its tokenizer has no padding token."""
    import tokenizers

    folder = tmp_path_factory.mktemp("checkpoint")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, WORDS[1]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=WORDS[0], model_max_length=8
    )
    wrapped.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def row_for(checkpoint, tmp_path):
    def run(content, model=None, **keys):
        (tmp_path / "prompts.txt").write_bytes(content)
        data = Data("text", str(tmp_path / "prompts.txt"))
        job = Job(model=model or Model("hf", str(checkpoint)), data=data, **keys)
        return run_job(checked(job), None).runs.to_pylist()[0]

    return run


def test_prompts_as_windows_saves_them_and_without_their_padding(row_for):
    row = row_for(PROMPTS.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (row["verdict"], row["batch_size"]) == ("round_off", 3)
    assert row["summary"].endswith("No top token changed, in 10 positions.")


def test_a_model_file_brings_its_own_tokenizer(row_for, checkpoint, tmp_path):
    (tmp_path / "net.py").write_text(
        "import transformers\n"
        f"FOLDER = {str(checkpoint)!r}\n"
        "build = lambda: transformers.LlamaForCausalLM.from_pretrained(FOLDER, use_cache=False)\n"
        "tokenizer = lambda: transformers.AutoTokenizer.from_pretrained(FOLDER)\n"
    )
    row = row_for(PROMPTS.encode(), Model("file", path=str(tmp_path / "net.py")), batch_size=2)
    assert row["summary"].endswith("in 8 positions."), row["summary"]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (PROMPTS.encode("cp1252"), {}, "as UTF-8 text"),
        (b"\n \n", {}, "has 0"),
        (PROMPTS.encode(), {"batch_size": 4}, "needs 4 or more prompts"),
        (b"cat " * 9, {}, "has 9 tokens, and the model takes at most 8"),
        (b"cat", {"model": Model("builtin", "mnist_mlp")}, "needs a tokenizer"),
    ],
)
def test_prompts_that_cannot_be_used(row_for, content, keys, message):
    row = row_for(content, **keys)
    assert row["verdict"] == "error" and message in row["summary"]


class Bigram(nn.Module):
    def __init__(self, spoil, outputs):
        super().__init__()
        self.table, self.head = nn.Embedding(8, outputs), Spoilt(spoil)

    def forward(self, input_ids, attention_mask):
        return {"logits": self.head(self.table(input_ids))}


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [(8, "The top token changed at 1 of 7 positions."), (5, "where round-off explains")],
)
def test_a_changed_top_token_counts_unless_it_is_padding(outputs, ending):
    def last_position_reversed(logits):
        return torch.cat([logits[:, :-1], -logits[:, -1:]], 1)

    batch = {"input_ids": torch.arange(8).view(2, 4), "attention_mask": torch.tensor([[1] * 4, [1, 1, 1, 0]])}
    summary = compare(Bigram(last_position_reversed, outputs), batch).runs.summary[0]
    assert ending in summary and ("token" in summary) == (outputs == 8)


def test_prompts_for_generation_are_padded_on_the_left(row_for):
    row = row_for(PROMPTS.encode(), generate=Generate(2, {"min_new_tokens": 2}))
    assert (row["verdict"], row["tokens_compared"]) == ("round_off", 6), row["summary"]
