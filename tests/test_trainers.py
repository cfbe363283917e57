"""Lightning and Hugging Face's `Trainer` on two ranks, against themselves on one device."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import graphmod as gm
from graphmod.distributed.sharded_tensor import piece_of
from tests.ranks.support import on_ranks
from tests.support import assert_close
from tests.sweeps import pairs, some

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
WIDTH = 48
PLANS = {"pipeline": {"strategy": "pipeline", "microbatches": 2}, "sharded": {"strategy": "data", "memory": 330_000}}


def layers(*sizes):
    return nn.Sequential(*[each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), nn.Tanh())])


def share_held(module):
    weights = list(module.parameters())
    return sum(piece_of(each).numel() for each in weights) / sum(each.numel() for each in weights)


def rows(shuffle=False):
    x = torch.randn(22, 6, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, (x.sum(1) > 0).long()), 8, shuffle)


def task(way):
    import lightning
    import torchmetrics

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = layers(6, *[WIDTH] * 6), nn.Linear(WIDTH, 2)
            self.heat, self.seen = nn.Parameter(torch.ones(())), torchmetrics.SumMetric()

        def forward(self, x):
            return self.head(self.body(x))

        def scores(self, x):
            return self.heat * (self(x) if way == "itself" else self.head(self.body(x)))

        def training_step(self, batch):
            penalty = sum(each.square().sum() for each in self.body.parameters())
            loss = F.cross_entropy(self.scores(batch[0] + torch.randn_like(batch[0])), batch[1]) + 1e-3 * penalty
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            return loss

        def validation_step(self, batch):
            self.seen(len(batch[0]))
            self.log("seen", self.seen)
            self.log("error", F.cross_entropy(self.scores(batch[0]), batch[1]), sync_dist=True, reduce_fx="sum")

        def predict_step(self, batch):
            return self.scores(batch[0])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    return Task()


def lightning_trainer(folder, options, **settings):
    import lightning

    from graphmod.lightning import GraphmodStrategy

    strategy = GraphmodStrategy(costs="estimate", **options) if dist.is_initialized() else "auto"
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", strategy=strategy, default_root_dir=folder, **quiet | settings)


def seed():
    """Only rank 0's counts."""
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    random.seed(dist.get_rank() if dist.is_initialized() else 0)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("plan", "way"), pairs(PLANS, ["itself", "parts"]))
def test_lightning_trains_evaluates_and_resumes_as_on_one_device(plan, way, tmp_path):
    def run(folder):
        settings = {
            "gradient_clip_val": 0.05,
            "accumulate_grad_batches": 2,
            "num_sanity_val_steps": int(way == "itself"),
        }
        seed()
        first = lightning_trainer(folder, PLANS[plan], max_epochs=1, **settings)
        first.fit(task(way), rows(shuffle=True), rows())
        trainer = lightning_trainer(folder, PLANS[plan], max_epochs=2, **settings)
        trainer.fit(
            module := task(way), rows(shuffle=True), rows(), ckpt_path=first.checkpoint_callback.best_model_path
        )
        logged = dict(trainer.callback_metrics)
        if dist.is_initialized():
            assert share_held(module) < 0.75
            assert list(trainer.strategy.plans) == ([""] if way == "itself" else ["body", "head"])
            state = trainer.optimizers[0].state
            assert all(piece_of(state[each]["exp_avg"]).shape == piece_of(each).shape for each in state)
        saved = torch.load(trainer.checkpoint_callback.best_model_path)
        results = trainer.validate(module, rows(), verbose=False), trainer.predict(module, rows())
        return logged, results, saved["state_dict"], saved["optimizer_states"][0]["state"]

    expected = run(tmp_path / "one")
    assert expected[0]["seen"] == 22
    for found in on_ranks(2, run, tmp_path / "two", timeout=120):
        assert_close(found, expected, 1e-7)


def test_lightning_trains_a_gan_by_hand_in_mixed_precision(tmp_path):
    def run():
        import lightning

        class Gan(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.maker, self.critic, self.automatic_optimization = layers(3, 16, 6), layers(6, 16, 1), False
                self.seen = []

            def forward(self, z):
                return self.maker(z)

            def training_step(self, batch):
                for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
                    with self.toggled_optimizer(optimizer):
                        scores = self.critic(self(torch.randn(len(batch[0]), 3)))
                        self.manual_backward(sign * (scores.mean() - self.critic(batch[0]).mean()))
                        optimizer.step()
                        optimizer.zero_grad()
                self.seen.append(scores.detach())

            def configure_optimizers(self):
                return [torch.optim.SGD(each.parameters(), 0.2) for each in (self.maker, self.critic)]

        seed()
        trainer = lightning_trainer(
            tmp_path, PLANS["pipeline"], max_epochs=1, precision="bf16-mixed", enable_checkpointing=False
        )
        trainer.fit(gan := Gan(), rows())
        assert not dist.is_initialized() or max(share_held(gan.maker), share_held(gan.critic)) < 1
        assert not dist.is_initialized() or "autocast to bfloat16" in str(trainer.strategy.plans["critic"])
        return gan.seen, gm.gather_state_dict(gan)

    expected = run()
    assert expected[0][0].dtype == torch.bfloat16
    for found in on_ranks(2, run):
        assert_close(found, expected, 0.02)


def test_a_loader_that_is_already_divided_is_refused(tmp_path):
    def run():
        loader = DataLoader(rows().dataset, 4, sampler=DistributedSampler(rows().dataset))
        with pytest.raises(gm.PlanError, match="DistributedSampler gives each rank a part"):
            lightning_trainer(tmp_path, {}, max_epochs=1).fit(task("itself"), loader)

    on_ranks(2, run)


def llama(device="cpu"):
    import transformers as hf

    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    with torch.device(device):
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True))


def texts():
    tokens = torch.randint(40, (11, 6), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row.masked_fill(row < 9, -100)} for row in tokens]


def hf_trainer(net, folder, options, **settings):
    import transformers as hf

    import graphmod.transformers

    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 8, "gradient_accumulation_steps": 2}
    schedule = {"max_steps": 3, "logging_steps": 1, "save_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    fixed = {"use_cpu": True, "disable_tqdm": True, "max_grad_norm": 0.5, "learning_rate": 0.01, "adam_epsilon": 1e-4}
    arguments = hf.TrainingArguments(str(folder), **sizes | schedule | fixed | settings)
    given = {"train_dataset": texts(), "eval_dataset": texts()}
    if options is None:
        return hf.Trainer(net, arguments, **given)
    return graphmod.transformers.Trainer(net, arguments, **given, **options, costs="estimate")


def history(trainer):
    names = ("loss", "grad_norm", "learning_rate", "eval_loss", "epoch", "total_flos")
    return [{name: entry[name] for name in names if name in entry} for entry in trainer.state.log_history]


@pytest.mark.parametrize("plan", some(reversed(PLANS)))  # The next test has a pipeline.
@pytest.mark.long
def test_hugging_faces_trainer_trains_evaluates_and_resumes_as_on_one_device(plan, tmp_path):
    def run(folder, options):
        seed()
        trainer = hf_trainer(net := llama(), folder, options, load_best_model_at_end=True, save_steps=2)
        trainer.train()
        assert options is None or share_held(net) < 0.75
        predicted = trainer.predict([{"input_ids": each["input_ids"]} for each in texts()]).predictions
        trainer.save_model(folder / "best")
        return history(trainer), predicted, type(net).from_pretrained(folder / "best").state_dict()

    def resume(options):
        trainer = hf_trainer(net := llama("meta" if options else "cpu"), tmp_path / "again", options)
        trainer.train(str(tmp_path / "two" / "checkpoint-2"))
        return history(trainer), gm.gather_state_dict(net)

    expected = run(tmp_path / "one", None)
    for found in on_ranks(2, run, tmp_path / "two", PLANS[plan], timeout=120):
        assert_close(found, expected, 2e-5)
    last = type(llama()).from_pretrained(tmp_path / "one" / "checkpoint-3").state_dict()
    for found in [resume(None), *on_ranks(2, resume, PLANS[plan], timeout=120)]:
        assert_close((found[0][3], found[1]), (expected[0][3], last), 2e-5)


def test_hugging_faces_trainer_tunes_lora_on_a_stream_in_mixed_precision(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({**each, "input_ids": each["input_ids"] * (torch.rand(6) < 0.8)} for each in texts())

    def run(options):
        import peft

        seed()
        net = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM"))
        trainer = hf_trainer(net, tmp_path / str(options is None), options, bf16=True)
        trainer.train_dataset = trainer.eval_dataset = Stream()
        torch.manual_seed(dist.get_rank() if options else 0)
        trainer.train()
        logits = torch.from_numpy(trainer.predict(texts()).predictions)
        assert torch.equal(logits, logits.bfloat16().float())
        assert options is None or "autocast to bfloat16" in str(trainer.plans[""])
        return history(trainer), logits

    expected = run(None)
    for found in on_ranks(2, run, PLANS["pipeline"], timeout=120):
        assert_close(found, expected, 0.01)
    assert (tmp_path / "False" / "checkpoint-3" / "adapter_model.safetensors").exists()
