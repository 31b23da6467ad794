"""timm and Hugging Face models, tiny and from local folders."""

import json
import os

import pytest
import torch
from model_jobs import load, rebuilt, step
from safetensors.torch import save_file

from parity_runner.worker.models.tensor_files import read_tensors
from parity_runner.worker.models.weights import load_weights
from parity_runner.worker.protocol.errors import SetupError
from parity_runner.worker.protocol.schema import Model

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

ENCODER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
BERT = {**ENCODER, "vocab_size": 30, "max_position_embeddings": 20}
GPT2 = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 30, "bos_token_id": 0, "eos_token_id": 0}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 30}
SETTINGS = {
    "GPT2LMHeadModel": GPT2,
    "GPT2ForSequenceClassification": GPT2,
    "BertForMaskedLM": BERT,
    "BertForSequenceClassification": BERT,
    "BertForTokenClassification": BERT,
    "T5ForConditionalGeneration": T5,
    "ViTForImageClassification": {**ENCODER, "image_size": 8, "patch_size": 4},
}


def saved(folder, architecture, settings):
    net = getattr(transformers, architecture)
    model = net(net.config_class(**settings))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("architecture", SETTINGS)
def test_each_head_gets_inputs_and_a_loss(tmp_path, architecture):
    original = saved(tmp_path, architecture, SETTINGS[architecture])
    source = load(source="hf", name=str(tmp_path))
    assert type(source.model) is type(rebuilt(source)) is type(original)
    torch.testing.assert_close(source.model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert step(source) == []

    batch = source.make_batch()
    output = source.model.double()(**batch.kwargs)
    assert all(isinstance(value, torch.Tensor) for value in output.values())
    assert source.loss(output, batch.targets).dtype == torch.float64


@pytest.mark.parametrize(("architecture", "settings"), [("BertModel", BERT), ("T5Model", T5)])
def test_a_bare_model_has_no_loss(tmp_path, architecture, settings):
    saved(tmp_path, architecture, settings)
    source = load(source="hf", name=str(tmp_path), sequence_length=8, batch_size=2)
    batch = source.make_batch()
    assert source.loss is None and batch.kwargs["attention_mask"].sum(1).tolist() == [8, 6]
    assert source.model(**batch.kwargs).last_hidden_state.shape == (2, 8, 8)


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "BertForMaskedLM", "T5ForConditionalGeneration"])
def test_labels_from_a_file_give_the_models_own_loss(tmp_path, architecture):
    original = saved(tmp_path, architecture, {**SETTINGS[architecture], "decoder_start_token_id": 0}).eval()
    tensors = {"input_ids": torch.randint(30, (2, 5)), "labels": torch.randint(30, (2, 5))}
    tensors["labels"][1, -1] = -100
    save_file(tensors, tmp_path / "batch.safetensors")
    source = load(source="hf", name=str(tmp_path), data=("tensors", tmp_path / "batch.safetensors"))
    batch = source.make_batch()
    torch.testing.assert_close(
        source.loss(source.model(**batch.kwargs), batch.targets), original(**tensors).loss
    )


def test_a_vit_takes_another_image_size(tmp_path):
    saved(tmp_path, "ViTForImageClassification", SETTINGS["ViTForImageClassification"])
    source = load(source="hf", name=str(tmp_path), image_size=12)
    assert source.make_batch().kwargs["pixel_values"].shape == (4, 3, 12, 12)
    assert step(source) == []


def test_a_configuration_alone_gives_random_weights_on_request(tmp_path):
    transformers.BertConfig(**BERT).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=r"model\.pretrained=false"):
        load(source="hf", name=str(tmp_path))
    source = load(source="hf", name=str(tmp_path), pretrained=False, args={"num_hidden_layers": 2})
    assert len(source.model.encoder.layer) == 2
    with pytest.raises(SetupError, match="use 1 to 20"):
        load(source="hf", name=str(tmp_path), pretrained=False, sequence_length=21).make_batch()


def test_pretrained_weights_keep_their_stored_dtype(tmp_path):
    saved(tmp_path, "BertModel", ENCODER).bfloat16().save_pretrained(tmp_path)
    assert {p.dtype for p in load(source="hf", name=str(tmp_path)).model.parameters()} == {torch.bfloat16}
    assert {t.dtype for t in read_tensors(tmp_path / "model.safetensors").values()} == {torch.bfloat16}


def test_a_repositorys_code_is_never_run(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}})
    )
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for args, message in (({}, "custom code"), ({"trust_remote_code": True}, "never runs")):
        with pytest.raises(SetupError, match=message):
            load(source="hf", name=str(tmp_path), args=args)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["test_resnet", "timm/test_vit"])
def test_timm_by_name(name):
    source = load(source="timm", name=name, pretrained=False, image_size=32, args={"num_classes": 3})
    assert source.make_batch().args[0].shape == (4, 3, 32, 32)
    assert step(source) == []
    assert type(rebuilt(source)) is type(source.model)


def test_timm_from_a_folder(tmp_path):
    original = timm.create_model("test_vit", num_classes=3)
    timm.models._hub.save_for_hf(original, tmp_path, safe_serialization=True)
    source = load(source="timm", name=str(tmp_path), batch_size=1)
    torch.testing.assert_close(source.model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert step(source) == []


def test_a_misspelt_timm_model():
    with pytest.raises(SetupError, match="Did you mean 'convnext_tiny'"):
        load(source="timm", name="convnext_tny")


@pytest.mark.parametrize("kind", ["ViTModel", "MixtralForCausalLM"])
def test_a_folder_that_save_pretrained_wrote_loads_under_the_models_own_names(kind, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    build = getattr(transformers, kind)
    config = build.config_class(**sizes, num_key_value_heads=2, vocab_size=8, image_size=16)
    saved, model = build(config), build(config)
    saved.save_pretrained(tmp_path)
    config.dtype = torch.bfloat16  # as published configs have it, whatever the model is built in
    load_weights(model, str(tmp_path))
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    config.num_hidden_layers = 2
    with pytest.raises(SetupError, match="does not fit"):
        load_weights(build(config), str(tmp_path))


def test_two_weights_are_not_loaded_into_one_that_is_tied(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    torch.save(model.state_dict(), tmp_path / "untied.pt")
    model[1].weight = model[0].weight
    torch.save(model.state_dict(), tmp_path / "tied.pt")
    load_weights(model, str(tmp_path / "tied.pt"))
    with pytest.raises(SetupError, match=r"ties '0.weight' to '1.weight', and their values differ"):
        load_weights(model, str(tmp_path / "untied.pt"))


def test_a_folder_that_was_saved_whole_and_in_shards_is_refused(tmp_path):
    for name in ("model.safetensors", "model.safetensors.index.json"):
        (tmp_path / name).touch()
    with pytest.raises(SetupError, match="Delete the older one"):
        load_weights(torch.nn.Linear(2, 2), str(tmp_path))


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.slow
def test_an_old_release_gets_a_checkpoint_without_unpickling_it(run, old_python, tmp_path):
    (tmp_path / "old.py").write_text(
        "import torch\ndef build(): return torch.nn.Linear(2, 2)\ndef inputs(): return torch.ones(3, 2)"
    )
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "right.pt")
    torch.save({"weight": Payload(str(tmp_path / "ran"))}, tmp_path / "wrong.pt")
    right, wrong = (
        run(
            Model(source="file", path=str(tmp_path / "old.py"), weights=str(tmp_path / name)),
            {"python": old_python},
            python=old_python,
        )
        for name in ("right.pt", "wrong.pt")
    )
    assert right.passed, right
    assert "could run code" in wrong.row.summary and not (tmp_path / "ran").exists()
