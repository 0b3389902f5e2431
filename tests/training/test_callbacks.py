"""On the real Trainer of Transformers, and the real Lightning."""

import csv
import subprocess
import sys

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from transformers import Trainer, TrainerCallback, TrainingArguments

import ray_eval
from ray_eval import Evaluator, InputError
from tests.conftest import REPOSITORY
from tests.support import tiny
from tests.support.corpora import letters
from tests.support.training import CORPUS, CURVE, PROTOCOL, TEXTS, expected_nll, with_dropout
from tests.training.lightning_ranks import Module

TOKENIZER = tiny.byte_tokenizer("eos")
ROWS = torch.tensor([list(letters(12, seed).encode()) for seed in range(20)])


def evaluator_in(folder):
    return Evaluator(CORPUS, TOKENIZER, PROTOCOL, out=folder / "out")


def stored_in(folder):
    return ray_eval.open(folder / "out").results.sort("step").collect()


def weights_of(model):
    return [weight.tolist() for weight in model.parameters()]


def trainer_in(folder, *callbacks, **settings):
    settings |= {"max_steps": 5, "learning_rate": 1e-2, "logging_steps": 1, "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], save_steps=2, **settings)
    rows = [{"input_ids": ids, "labels": ids} for ids in ROWS]
    return Trainer(with_dropout(), arguments, train_dataset=rows, callbacks=list(callbacks))


def logged(trainer, name):
    return {logs["step"]: logs[name] for logs in trainer.state.log_history if name in logs}


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_logs_the_figures_and_trains_as_without(tmp_path, bf16):
    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            heard.extend([state.global_step] * (f"eval_{CURVE}/bpb_low" in logs))

    (plain := trainer_in(tmp_path, bf16=bf16)).train()
    heard, trainer = [], trainer_in(tmp_path, Logger(), bf16=bf16)
    trainer.add_callback(evaluator_in(tmp_path).for_transformers(every=2, log=trainer.log))
    trainer.train()
    assert weights_of(trainer.model) == weights_of(plain.model)
    assert logged(trainer, "loss") == logged(plain, "loss")

    stored = stored_in(tmp_path)
    assert heard == stored["step"].to_list() == [0, 2, 4, 5]
    assert logged(trainer, f"eval_{CURVE}/ppl") == dict(stored.select("step", "ppl").rows())
    assert set(stored["dtype"]) == {"bfloat16" if bf16 else "float32"}
    expected = expected_nll(trainer.model, TOKENIZER)
    assert stored["nll"][-1] == pytest.approx(expected, rel=0.01 if bf16 else 1e-6)


def test_a_trainer_that_resumes_goes_on_with_the_series(tmp_path):
    trainer_in(tmp_path).train()
    trainer = trainer_in(tmp_path, evaluator_in(tmp_path).for_transformers(every=2))
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert (
        list(logged(trainer, f"eval_{CURVE}/bpb"))
        == stored_in(tmp_path)["step"].to_list()
        == [4, 5]
    )


def test_a_trainer_says_whether_it_starts_over_or_resumes(tmp_path):
    def train(every, checkpoint=None):
        trainer_in(tmp_path, evaluator_in(tmp_path).for_transformers(every)).train(checkpoint)

    train(every=3)
    train(every=3)
    train(every=4, checkpoint=str(tmp_path / "checkpoint-2"))
    steps = stored_in(tmp_path).group_by("series").agg("step")
    assert dict(steps.rows()) == {
        "training": [0, 3, 5],
        "training-2": [0, 4, 5],
        "training-2 (abandoned from step 3)": [3],
    }


def test_a_model_that_has_diverged_does_not_stop_the_trainer(tmp_path):
    trainer = trainer_in(tmp_path, evaluator_in(tmp_path).for_transformers(every=5))
    trainer.model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.warns(UserWarning, match="Step [05] has no result: .*diverged"):
        assert trainer.train().global_step == 5


class WithForward(Module):
    def forward(self, ids):
        return self.net(ids).logits


class WithKeywords(Module):
    def forward(self, **inputs):
        return self.net(inputs["input_ids"], inputs["attention_mask"])


class WithMask(Module):
    def forward(self, ids, attention_mask, labels=None):
        return self.net(ids, attention_mask, labels=labels)


class WithLabels(Module):
    def forward(self, *, labels, input_ids, attention_mask, position_ids):
        return self.net(input_ids, attention_mask, position_ids, labels=labels).to_tuple()


class WithBatch(Module):
    def forward(self, batch):
        return self.net(**batch).loss


def fit(module, folder, *callbacks, **settings):
    quiet = dict.fromkeys(
        ["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    settings |= {"max_steps": 5, "accumulate_grad_batches": 2, "accelerator": "cpu"}
    trainer = lightning.Trainer(
        logger=CSVLogger(folder), callbacks=[*callbacks], **quiet, **settings
    )
    torch.manual_seed(0)
    trainer.fit(module, torch.utils.data.DataLoader(ROWS, batch_size=2, shuffle=True))
    return trainer


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(("kind", "precision"), [(Module, "32-true"), (WithForward, "bf16-mixed")])
def test_lightning_logs_the_figures_and_trains_as_without(tmp_path, kind, precision):
    fit(plain := kind(), tmp_path, precision=precision)
    callback = evaluator_in(tmp_path).for_lightning(every=2)
    trainer = fit(module := kind(), tmp_path, callback, precision=precision)
    assert weights_of(module) == weights_of(plain)

    stored, is_narrow = stored_in(tmp_path), "bf16" in precision
    assert stored["step"].to_list() == [0, 2, 4, 5]
    assert set(stored["dtype"]) == {"bfloat16" if is_narrow else "float32"}
    expected = expected_nll(module.net, TOKENIZER)
    assert stored["nll"][-1] == pytest.approx(expected, rel=0.01 if is_narrow else 1e-6)
    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:  # noqa: PTH123
        drawn = [(int(row["step"]), float(row[f"{CURVE}/bpb"])) for row in csv.DictReader(file)]
    assert drawn == stored.select("step", "bpb").rows()
    assert trainer.callback_metrics[f"{CURVE}/bpb"] == pytest.approx(stored["bpb"][-1])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning_asks_which_of_several_parts_is_the_model(tmp_path):
    module, evaluator = Module(), evaluator_in(tmp_path)
    module.teacher = with_dropout(seed=1)
    module.loss = torch.nn.CrossEntropyLoss(weight=torch.ones(3))
    with pytest.raises(InputError, match=r"attribute=.*It has: net, teacher\."):
        fit(module, tmp_path, evaluator.for_lightning(every=5))
    fit(module, tmp_path, evaluator.for_lightning(every=5, attribute="net"))
    assert stored_in(tmp_path)["nll"][-1] == pytest.approx(expected_nll(module.net, TOKENIZER))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", [WithKeywords, WithMask, WithLabels])
def test_lightning_gives_a_forward_pass_the_inputs_that_it_asks_for(tmp_path, kind):
    module = kind()
    trainer = fit(module, tmp_path, Evaluator(CORPUS, TOKENIZER, PROTOCOL).for_lightning(every=5))
    loss = expected_nll(module.net, TOKENIZER) / len("".join(TEXTS))
    assert trainer.callback_metrics[f"{CURVE}/ppl"].log() == pytest.approx(loss, rel=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning_offers_the_parts_of_a_module_whose_forward_pass_takes_no_ids(tmp_path):
    with pytest.raises(InputError, match=r"forward pass failed.*attribute=.*It has: net"):
        fit(WithBatch(), tmp_path, evaluator_in(tmp_path).for_lightning(every=5))


@pytest.mark.long
def test_the_example_ends_with_its_curve_in_the_report_and_in_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    subprocess.run([sys.executable, REPOSITORY / "jobs/training/train.py", tmp_path], check=True)
    events = EventAccumulator(str(tmp_path / "results/tensorboard/tiny")).Reload()
    curve = [event.value for event in events.Scalars("val.bin/sliding-64-32/ppl")]
    assert (len(curve), curve[0]) == (9, pytest.approx(512, rel=0.05))
    assert curve[-1] < 50
    assert "tiny/step-200" in (tmp_path / "results/report.html").read_text()
