"""From words and YAML files to jobs, with nothing run."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest

from parity_runner.cli import arguments
from parity_runner.cli.hydra_adapter.compose import rehearse
from parity_runner.cli.hydra_adapter.overrides import as_typed
from parity_runner.cli.hydra_adapter.plan import Plan
from parity_runner.cli.keys import KEYS, presets
from parity_runner.config.validate import ConfigError, checked
from parity_runner.worker.protocol.schema import Determinism, Job, Model, Optimizer, Override

DOCS = Path(__file__).parents[2] / "docs"
STOCK = Determinism(**dict.fromkeys(vars(Determinism())))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plan(line):
    options = arguments.parse(shlex.split(line))
    return Plan.of(options.overrides, options.multirun, options.file, options.folders)


def jobs(line):
    made = plan(line)
    return [checked(rehearse(made.composer.compose(job), number)) for number, job in enumerate(made.jobs)]


def job(line):
    (only,) = jobs(line)
    return only


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def test_the_default_presets_are_the_schemas_defaults():
    assert job("") == Job(model=Model(name="resnet18"))


def test_presets_are_chosen_for_each_side_by_name():
    result = job("model=VGG16 reference.model=mnist_bn reference.determinism=stock tolerance=absolute")
    assert (result.model.name, result.reference.model.source) == ("vgg16", "builtin")
    assert (result.determinism, result.reference.determinism) == (Determinism(), STOCK)
    assert (result.tolerance.policy, result.tolerance.atol) == ("absolute", 1e-2)


@pytest.mark.parametrize("name", ["é (1)/~net.py", "it's [2]=x.py", "a,b.py", "back\\slash.py", "2.10"])
def test_any_path_gets_past_hydras_parser(name):
    write(name, "")
    result = job(shlex.join([f"model.path={name}", f"reference.model.path={name}", f"hydra.run.dir={name}"]))
    assert result.model == result.reference.model == Model(source="file", path=str(Path(name).absolute()))


def test_a_fused_weight_is_renamed_to_a_list():
    typed = job("reference.model.rename.qkv=[q,k,v] reference.model.rename.layer.1.both=[1.10,2]")
    text = b"reference.model.rename:\n  qkv: [q, k, v]\n  layer.1.both: [1.10, 2]\n"
    expected = {"qkv": ["q", "k", "v"], "layer.1.both": ["1.10", "2"]}
    assert typed.reference.model.rename == job(write("job.yaml", text)).reference.model.rename == expected


def test_free_form_keys_and_lists_need_no_plus_or_brackets():
    result = job(
        "model._target_=torch.nn.LSTM model.args.hidden_size=8 imports=backend keep=[1.10,layer*] "
        "reference.model.rename.features.0=stem reference.model.rename.features.1=norm +seed=3 threads=None"
    )
    assert result.model == Model(source="target", _target_="torch.nn.LSTM", args={"hidden_size": 8})
    renamed = {"features.0": "stem", "features.1": "norm"}
    assert result.reference.model == dataclasses.replace(result.model, rename=renamed)
    assert (result.imports, result.keep, result.seed) == (["backend"], ["1.10", "layer*"], 3)


def test_a_reference_that_names_no_model_keeps_the_candidates_other_arguments():
    result = job(
        "model.path=net.py model.args.width=8 model.args.fused=true reference.model.args.fused=false"
    )
    assert result.model.args == {"width": 8, "fused": True}
    assert result.reference.model == dataclasses.replace(result.model, args={"width": 8, "fused": False})


def test_each_sides_optimizer_is_the_same_typed_or_in_a_file():
    typed = job(
        "optimizer=AdamW optimizer.args.lr=1e-4 optimizer.args.betas=[0.9,0.95] optimizer.args.fused=true "
        "reference.optimizer._target_=torch.optim.Adam"
    )
    text = """
        optimizer: adamw
        optimizer.args: {lr: 1e-4, betas: [0.9, 0.95], fused: true}
        reference:
          optimizer: {_target_: torch.optim.Adam}
    """
    assert typed == job(write("job.yaml", text))
    assert typed.optimizer == Optimizer("adamw", args={"lr": 1e-4, "betas": [0.9, 0.95], "fused": True})
    assert typed.reference.optimizer == Optimizer("target", "torch.optim.Adam")


def test_optimizers_and_their_arguments_can_be_swept():
    swept = jobs("-m optimizer=sgd,adam optimizer.args.lr=0.1,0.2 reference.optimizer=adam")
    assert [(each.optimizer.name, each.optimizer.args["lr"]) for each in swept] == [
        ("sgd", 0.1),
        ("sgd", 0.2),
        ("adam", 0.1),
        ("adam", 0.2),
    ]
    assert {each.reference.optimizer.name for each in swept} == {"adam"}


def test_a_sweep_is_every_combination_wherever_the_flag_stands():
    line = "dtype=float64 -m model=resnet18,file model.path=é.py reference.model=null,vgg11"
    assert [(each.model.source, each.reference.model is None) for each in jobs(line)] == [
        ("torchvision", True),
        ("torchvision", False),
        ("file", True),
        ("file", False),
    ]
    typed = ["dtype=float64", "model=file", "model.path=é.py", "reference.model=null"]
    assert as_typed(plan(line).jobs[2]) == typed


def test_devices_are_dealt_to_the_jobs_in_turn():
    line = "launcher=joblib seed=range(4) devices=[cuda:0,cuda:1,cuda:2]"
    assert [each.device for each in jobs(line)] == ["cuda:0", "cuda:1", "cuda:2", "cuda:0"]
    assert plan(line).config.hydra.launcher.n_jobs == 3


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("experiment=bring_up", 20),
        ("+experiment=distinct_values", 7),
        ("experiment=distinct_values batch_size=4,128", 2),
        ("experiment=float32_vs_float64", 2),
        ("experiment=old_vs_new -m python=old,older", 2),
        ("launcher=slurm model=glob(mnist*)", 3),
    ],
)
def test_each_experiment_is_one_command(line, count):
    made = plan(line)
    assert made.is_sweep
    assert len(made.jobs) == count


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bacth_size=3", "no key bacth_size. Did you mean batch_size?"),
        ("+bacth_size=3", "Did you mean batch_size?"),
        ("atol=1", "Did you mean tolerance.atol?"),
        ("reference.seed=1", "seed holds for both sides"),
        ("-m model=resnet18,vg16", "model=vg16 is not valid. Did you mean vgg16?"),
        ("-m batch_size=1,four", "batch_size=four is not valid: it must be a whole number"),
        ("model=net.py", "model=file model.path=net.py"),
        ("model=vgg16 model.path=net.py", "read only by model=file"),
        ("data.path=images", "data=images"),
        ("reference=cuda", "such as reference.device="),
        ("resnet18", "Did you mean model=resnet18?"),
        ("--batch-size 3", "Keys take no dashes: batch_size=VALUE"),
        ("batch_size=1,4", "Add -m"),
        ("experiment=old_vs_new", "needs a value for python"),
        ("'seed=${nowhere}'", "'nowhere' not found"),
        ("-m seed=range(1000000000000)", "more values than a sweep may have jobs"),
        ("-m seed=range(200) batch_size=range(1,201)", "40,000 jobs, and the limit is 10,000"),
        ("-m device=cpu,mps devices=[cpu]", "cannot be swept as well"),
        ("missing.yaml", "Cannot read the config file missing.yaml"),
    ],
)
def test_what_cannot_be_composed_is_refused_with_its_cause(line, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        plan(line)


NIGHTLY = """\
model: vgg16
dtype: Float32
autocast: no
mkldnn: off
save_trace: mes tracés/2.10
reference.determinism: stock
reference:
  model:
    path: net.py
    args: {eps: 1e-5, norm: no, bias: false}
tolerance:
  atol: 1e-5
  exempt: 1.10
  overrides:
    - {module: 2.10, scale: 4}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_means_what_its_author_meant(encoding):
    result = job(shlex.quote(write("ma config/config.yaml", NIGHTLY.replace("\n", "\r\n").encode(encoding))))
    assert (result.model.name, result.dtype, result.autocast, result.mkldnn) == (
        "vgg16",
        "float32",
        None,
        False,
    )
    assert result.save_trace == str(Path("mes tracés/2.10").absolute())
    assert result.reference.determinism == STOCK
    assert result.reference.model.args == {"eps": 1e-5, "norm": "no", "bias": False}
    assert (result.tolerance.atol, result.tolerance.exempt) == (1e-5, ["1.10"])
    assert result.tolerance.overrides == [Override(module="2.10", scale=4)]


def test_a_no_break_space_in_quotes_is_kept():
    write("job.yaml", "save_trace: 'mes\xa0traces'  # a\xa0comment\n".encode())
    assert Path(job("job.yaml").save_trace).name == "mes\xa0traces"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_presets_package_line_is_read_in_each_encoding(encoding):
    write("mine/data/few.yaml", "# @package _global_\r\nbatch_size: 3\r\n".encode(encoding))
    assert job("--config-dir mine data=few").batch_size == 3


def test_a_dotted_key_in_a_file_is_not_lost_to_a_later_section():
    write("job.yaml", "model.args.width: 8\nmodel:\n  path: net.py\n  args: {depth: 2}\n")
    assert job("job.yaml").model.args == {"width": 8, "depth": 2}


def test_the_command_line_beats_the_file_and_the_file_beats_its_experiment():
    write("job.yaml", "experiment: distinct_values\nbatch_size: 3\nseed: 1\nreference: {model: vgg11}\n")
    result = job("job.yaml seed=2 reference.model.weights=DEFAULT")
    assert (result.model.name, result.batch_size, result.seed) == ("small_net", 3, 2)
    assert result.reference.model == Model(name="vgg11", weights="DEFAULT")


@pytest.mark.parametrize(
    "content",
    [
        "model: [mnist_mlp, vgg11]\nbatch_size:\n  - 1\n  - 4\n",
        "defaults: [config, _self_]\nhydra:\n  mode: MULTIRUN\n  sweeper:\n"
        "    params:\n      model: mnist_mlp,vgg11\n      batch_size: 1,4\n",
    ],
)
def test_one_file_holds_a_whole_sweep(content):
    write("conf/nightly.yml", content)
    found = [(each.model.name, each.batch_size) for each in jobs("--config-dir conf --config-name nightly")]
    assert found == [("mnist_mlp", 1), ("mnist_mlp", 4), ("vgg11", 1), ("vgg11", 4)]


def test_a_users_preset_counts_even_with_a_built_in_name():
    write("conf/model/resnet50.yaml", "source: file\npath: net.py\n")
    write("conf/experiment/ours.yaml", "\ufeff# @package _global_\r\nmodel: resnet50\r\n")
    write("conf/python/notes.yaml", "")
    result = job("--config-dir conf experiment=ours python=old")
    assert (result.model.source, Path(result.python).name) == ("file", "old")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nreference:\n  dtpye: float32\n", "line 3: There is no key reference.dtpye. Did you mean"),
        ("seed: 1\nseed: 2\n", "seed is set twice"),
        ("reference:\n\tdtype: float32\n", "line 2: .* Indent with spaces"),
        ("seed: 1\nsave_trace: é\n".encode("cp1252"), "not plain UTF-8 text: .* at position 21"),
        ("seed: 1\n\x1a", "not plain UTF-8 text: special characters"),
        ("reference:\n\xa0\xa0dtype: float32\n", "line 2: there is a no-break space"),
        ("seed: 1\ndtype:\xa0float32\nmode: eval\n", "line 2: there is a no-break space"),
        ("dtype:\xa0float32\nmode: eval\n", "line 1: there is a no-break space"),
        ("save_trace: old\xa0\n", "line 1: there is a no-break space"),
        ("model=vgg16\n", "key: value"),
        ("dtype:\n", "line 1: dtype has no value"),
        ("batch_size: []\n", "is empty"),
        ("model: vg16\n", "Did you mean vgg16"),
        ("model:\n  args: &loop {x: *loop}\n", "contains itself"),
        ("# nothing\n", "sets no keys"),
    ],
)
def test_a_broken_file_gets_its_cause(content, message):
    with pytest.raises(ConfigError, match=message):
        plan(write("job.yaml", content))


def test_the_reference_page_has_every_key_and_preset():
    page = (DOCS / "configuration.md").read_text("utf-8")
    names = {name.removeprefix("reference.") for name, key in KEYS.items() if not key.is_section}
    names |= {name for group in ("data", "determinism", "tolerance", "experiment") for name in presets(group)}
    assert {name for name in names if f"`{name}`" not in page} == set()
