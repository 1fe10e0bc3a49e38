"""Trainers, scripts, loggers and notebooks, with nothing written for any one of them."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab

pytestmark = pytest.mark.usefixtures("nothing_left_behind")

frameworks = pytest.mark.xdist_group("frameworks")  # they are slow to import


@frameworks
@pytest.mark.slow
def test_under_hugging_faces_trainer_with_padding_and_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    model = BertForSequenceClassification(
        BertConfig(vocab_size=20, num_hidden_layers=1, hidden_act="relu", **sizes)
    )
    words, first = model.bert.embeddings.word_embeddings.weight.data, model.bert.encoder.layer[0]
    words[:, 0], words[0, 0] = -0.1, 0.1
    first.intermediate.dense.weight.data[16:], first.intermediate.dense.bias.data[:16] = (
        torch.eye(16)[0],
        1,
    )
    tokens = F.pad(torch.randint(1, 20, (64, 8), dtype=torch.long), (0, 24))
    rows = [{"input_ids": own, "attention_mask": own > 0, "labels": own[0] % 2} for own in tokens]
    arguments = TrainingArguments(
        tmp_path,
        max_steps=20,
        gradient_accumulation_steps=2,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    with SummaryWriter(tmp_path / "board") as board:

        def log(step, scalars):
            for name, value in scalars.items():
                board.add_scalar(name, value, step)

        with actlab.watch(model, every=5, on_frame=log) as run:
            Trainer(model, arguments, train_dataset=rows).train()
    name = "bert.encoder.layer.0.intermediate.intermediate_act_fn"
    assert run.history.step.tolist() == [0, 5, 10, 15, 20]
    assert (run.recording.setup.optimizer, run.recording.setup.unobserved) == ("adamw", ())
    assert run.dead_units[name] == list(range(16, 32))
    assert set(run.attention.layer) == {"bert.encoder.layer.0.attention.self"}
    written = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [(own.step, own.value) for own in written.Scalars(f"dead/{name}")][-1] == (20, 0.5)
    assert [own.value for own in written.Scalars("loss")] == pytest.approx(
        run.history.loss.tolist()
    )


@frameworks
@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_llama_equals_hooks_and_its_own_attention(attention):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=20, num_hidden_layers=2, intermediate_size=48, initializer_range=0.3, **sizes
    )
    model = LlamaForCausalLM(config).eval()
    model.set_attn_implementation(attention)
    model.model.layers[1].mlp.up_proj.weight.data[:5] = 0
    batch = {
        "input_ids": torch.randint(20, (4, 9)),
        "attention_mask": torch.arange(9) < torch.tensor([[9], [4], [6], [9]]),
    }
    run, read = actlab.inspect(model, [batch]), []
    for block in model.model.layers:
        block.mlp.down_proj.register_forward_pre_hook(lambda _, args: read.append(args[0]))
    model.set_attn_implementation("eager")
    weights = model(**batch, output_attentions=True).attentions
    real = [own[batch["attention_mask"]] for own in read]
    assert run.layers.act_max.tolist() == pytest.approx(
        [own.max().item() for own in real], rel=1e-4
    )
    assert list(run.dead_units.values()) == [[], [0, 1, 2, 3, 4]]
    counted = batch["attention_mask"] & (torch.arange(9) > 0)
    entropy = [torch.special.entr(own).sum(-1).transpose(1, 2)[counted].mean(0) for own in weights]
    assert run.attention.entropy.tolist() == pytest.approx(torch.cat(entropy).tolist(), rel=1e-3)


@frameworks
@pytest.mark.slow
def test_a_mixtrals_experts_are_measured_or_named():
    from transformers import MixtralConfig, MixtralModel

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = MixtralModel(
        MixtralConfig(
            vocab_size=20, **sizes, intermediate_size=8, num_hidden_layers=1, num_local_experts=2
        )
    )
    model.layers[0].mlp.experts.gate_up_proj.data[1, 8:10] = 0
    tokens = torch.randint(20, (8, 8))
    assert "measured together" in actlab.inspect(model, tokens).diagnosis.summary
    model.set_experts_implementation("eager")
    assert list(actlab.inspect(model, tokens).dead_units.values()) == [[], [0, 1]]


@frameworks
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_under_lightning(mlp, batch):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, rows):
            return F.cross_entropy(self.net(rows[0]), rows[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    task, rows = Task(), torch.utils.data.DataLoader([batch() for _ in range(40)], None)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    with actlab.watch(task) as run:
        lightning.Trainer(max_epochs=3, accelerator="cpu", **quiet).fit(task, rows, rows)
    assert (run.recording.names, run.history.step.iloc[-1], run.verdict) == (
        ["net.1", "net.3"],
        120,
        "healthy",
    )


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.slow
def test_updates_by_hand_give_the_frames_that_sgd_gives(mlp, batch, loop, through_data):
    model = mlp()
    with actlab.watch(model) as by_hand:
        for _ in range(150):
            x, y = batch()
            F.cross_entropy(model(x), y).backward()
            for weight in model.parameters():
                (weight.data if through_data else weight.detach()).add_(weight.grad, alpha=-0.3)
            model.zero_grad()
    torch.manual_seed(0)
    model = mlp()
    with actlab.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.3)) as usual:
        loop(model, optimizer, 150)
    assert by_hand.layers.equals(usual.layers)
    assert by_hand.state == usual.state == "healthy"


def test_a_model_that_is_still_being_built_has_all_its_layers(mlp, loop):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    with actlab.watch(model) as run:
        model.append(mlp())
        loop(model, torch.optim.Adam(model.parameters()), 30)
    assert (run.recording.names, run.recording.setup.unobserved) == (["1", "2.1", "2.3"], ())


def test_raw_tensors_are_shown_how_to_be_wrapped():
    with pytest.raises(actlab.InputError, match=r"(?s)not list.*class Net\(torch.nn.Module\)"):
        actlab.watch([torch.randn(3, 3, requires_grad=True)])


def test_a_fault_in_on_frame_ends_nothing(mlp, loop, capsys):
    model = mlp()
    with actlab.watch(model, on_frame=lambda *_: 1 / 0) as run:
        loop(model, torch.optim.Adam(model.parameters()), 30)
    assert (run.status, capsys.readouterr().err.count("on_frame raised")) == ("finished", 1)


@pytest.mark.slow
def test_a_notebooks_display_is_updated_in_place(mlp, loop, monkeypatch):
    from IPython.core.interactiveshell import InteractiveShell

    shell, shown = InteractiveShell.instance(), []
    monkeypatch.setattr(shell, "kernel", SimpleNamespace(), raising=False)
    monkeypatch.setattr(
        shell.display_pub, "publish", lambda data, **more: shown.append((data, more))
    )
    model = mlp()
    with actlab.watch(model):
        loop(model, torch.optim.Adam(model.parameters(), 0.02), 120)
    InteractiveShell.clear_instance()
    assert len({more["transient"]["display_id"] for _, more in shown}) == 1
    assert [more.get("update", False) for _, more in shown][:3] == [False, True, True]
    assert "Step 120" in shown[-1][0]["text/html"]


def test_under_fsdp2(tmp_path, mlp, loop):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meet", world_size=1, rank=0)
    try:
        runs = []
        for sharded in (False, True):
            torch.manual_seed(0)
            model = nn.Sequential(mlp())
            for part in (model[0][0], model) if sharded else ():
                fully_shard(part)
            with actlab.watch(model, steps=30, rerun=False) as run:
                loop(model, torch.optim.Adam(model.parameters(), 0.02), 30)
            runs.append(
                run.layers[["layer", "sparsity", "pre_grad_rms", "weight_norm", "update_ratio"]]
            )
    finally:
        torch.distributed.destroy_process_group()
    assert runs[1].layer.tolist() == runs[0].layer.tolist() and not run.recording.setup.unobserved
    torch.testing.assert_close(
        *(own.iloc[:, 1:].to_numpy() for own in runs), equal_nan=True, rtol=1e-4, atol=0
    )
