"""Hugging Face's trainers, on the planner: `from graphmod.transformers import Trainer`."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState, DistributedType, PartialState
from accelerate.utils import convert_outputs_to_fp32
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_pt_utils import find_batch_size

from graphmod.distributed.sharded_tensor import ShardedTensor
from graphmod.distributed.world import current_world
from graphmod.errors import PlanError
from graphmod.parallel.model import ParallelModel
from graphmod.planner.plan import Plan
from graphmod.pretrained import models
from graphmod.storage import save_weights
from graphmod.storage.checkpoints.team import Team
from graphmod.trainers import batches, states
from graphmod.trainers.spreader import OPTIONS, Spreader

__all__ = ["Seq2SeqTrainer", "Trainer"]


@contextlib.contextmanager
def _one_device() -> Iterator[None]:
    """Accelerate neither divides batches nor gathers results. It still knows which rank is to log and to save."""

    def describe(**facts: Any) -> None:
        for state in (PartialState._shared_state, AcceleratorState._shared_state):
            if state:
                state.update(facts)

    before = PartialState()
    facts = {"distributed_type": before.distributed_type, "num_processes": before.num_processes}
    describe(distributed_type=DistributedType.NO, num_processes=1)
    try:
        yield
    finally:
        describe(**facts)


def _check(model: Any, args: Any) -> None:
    if args.fsdp or args.deepspeed or args.parallelism_config:
        raise PlanError("graphmod shards weights by itself.\n  Leave out fsdp, deepspeed and parallelism_config.")
    if isinstance(model, ParallelModel):
        raise PlanError("this trainer calls parallelize by itself.\n  Give it the model, and those options.")
    if (world := current_world()) and (args.world_size != world.size or args.device.type != world.device.type):
        raise PlanError(
            f"the {world.size} ranks are on {world.device.type}, and the TrainingArguments do not say so.\n"
            "  Make them inside the function that is launched, with use_cpu=True for ranks on the CPU."
        )


def _on_one_device(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(transformers.Trainer, name))
    def method(self: "Trainer", *args: Any, **kwargs: Any) -> Any:
        with _one_device():
            return getattr(super(Trainer, self), name)(*args, **kwargs)

    return method


class Trainer(transformers.Trainer):
    """Trains on all devices as `transformers.Trainer` would on one. `per_device_train_batch_size` is the whole batch.

    It also takes the options of `graphmod.parallelize`, such as `strategy`, `memory` and `weights`. For a subclass of
    the original, write `class Mine(graphmod.transformers.Trainer, ThatSubclass)`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._options = {name: kwargs.pop(name) for name in OPTIONS & kwargs.keys()}
        self._last: Spreader | None = None
        super().__init__(*args, **kwargs)
        # On the instance, so that a subclass may replace them.
        self.training_step: Any = functools.partial(self._training_step, self.training_step)
        self.prediction_step: Any = functools.partial(self._prediction_step, self.prediction_step)

    train = _on_one_device("train")
    evaluate = _on_one_device("evaluate")
    predict = _on_one_device("predict")

    @property
    def plans(self) -> dict[str, Plan]:
        """Those made so far, by the path of their module. That of the model itself is `""`."""
        return self._spreader.plans

    @property
    def _spreader(self) -> Spreader:
        if self._last is None or self._last.root is not self.model:
            self._last = Spreader(self.model, self._options, self._optimizers, self._in_mixed_precision)
            self._last.prepare(self.args.device)
        return self._last

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [] if self.optimizer is None else [self.optimizer]

    def _in_mixed_precision(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """As Accelerate would have rewritten the model's `forward`."""
        return convert_outputs_to_fp32(self.accelerator.autocast()(call)) if self.accelerator.native_amp else call

    def create_accelerator_and_postprocess(self) -> None:
        def prepare_model(model: Any, *args: Any, **kwargs: Any) -> Any:
            if model is not self.model:
                return prepare(model, device_placement=True, evaluation_mode=True)
            self.accelerator._models.append(model)
            return model

        args = self.args
        _check(self.model, args)
        args._n_gpu, args.accelerator_config.dispatch_batches = min(1, args.n_gpu), False
        self._options.setdefault("devices", ["cpu"] if args.device.type == "cpu" else "auto")
        self._options.setdefault("compile", bool(args.torch_compile))
        super().create_accelerator_and_postprocess()
        prepare = self.accelerator.prepare_model
        self.accelerator.prepare_model, self.accelerator.device_placement = prepare_model, False

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """The plan does that."""

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        batches.check_whole(self.callback_handler.train_dataloader)
        shared = (batches.first_ranks_batch(each, self.model) for each in epoch_iterator)
        return super().get_batch_samples(shared, *args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._spreader.begin_training()
        return super()._prepare_for_training(*args, **kwargs)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._spreader.intercepting():
            return step(*args, **kwargs)

    def _training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._spreader.accumulating(not self.accelerator.sync_gradients):
            return self._step(step, *args, **kwargs)

    def _prediction_step(self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loader = self.accelerator.gradient_state.active_dataloader
        if loader is not None and loader.end_of_dataloader and loader.remainder == -1:
            loader.remainder = find_batch_size(inputs) or -1  # A stream's last batch counts for the rows that it has.
        return self._step(step, model, batches.first_ranks_batch(inputs, self.model), *args, **kwargs)

    def _by_first(self, action: Callable[[], Any]) -> None:
        """All ranks wait for it, since they may read next what it writes."""
        Team(current_world(), "saving").first(action)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._by_first(lambda: None)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        def save_the_rest() -> None:
            if not together:
                save_weights(folder, self.model)
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))

        folder = output_dir or self.args.output_dir
        if self._spreader.options.get("weights") is not None:
            raise PlanError("the model gets its `weights` at its first call.\n  Train or evaluate before saving.")
        planned = self._spreader.models.get(self.model)
        if together := planned is not None or any(isinstance(each, ShardedTensor) for each in self.model.parameters()):
            save_weights(folder, self.model if planned is None else planned)
        self._by_first(save_the_rest)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        def save() -> None:
            torch.save(state, os.path.join(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

        state = states.gathered(self.optimizer.state_dict())
        self._by_first(save)

    def _save_rng_state(self, output_dir: str) -> None:
        self._by_first(functools.partial(super()._save_rng_state, output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        options, adapted = self._spreader.options, models.has_adapters(self.model)
        if (base := options.get("weights")) is not None or any(each.is_meta for each in self.model.parameters()):
            bases = [*base] if isinstance(base, list | tuple) else [base]
            options["weights"] = [*bases, resume_from_checkpoint] if adapted else resume_from_checkpoint
        elif adapted:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            states.load_weights(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        def load() -> None:
            saved = torch.load(file, map_location="cpu", weights_only=True)
            states.load_optimizer(self.optimizer, saved)
            self.lr_scheduler.load_state_dict(torch.load(file.with_name(SCHEDULER_NAME), weights_only=True))

        if checkpoint and (file := Path(checkpoint, OPTIMIZER_NAME)).is_file():
            if any(each.is_meta for each in self.model.parameters()):
                self._spreader.after_placing.append(load)
            else:
                load()


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """The same for `transformers.Seq2SeqTrainer`."""
