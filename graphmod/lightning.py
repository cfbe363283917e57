"""A strategy for Lightning: `Trainer(strategy=GraphmodStrategy())`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from graphmod.distributed.world import current_world
from graphmod.errors import PlanError
from graphmod.planner.plan import Plan
from graphmod.trainers import batches, states
from graphmod.trainers.spreader import OPTIONS, Spreader

# It comes in two packages, and each takes only its own strategies.
_is_old = "lightning" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")
)
pl: Any = importlib.import_module("pytorch_lightning" if _is_old else "lightning.pytorch")
_environments: Any = importlib.import_module(f"{pl.__name__}.plugins.environments")

__all__ = ["GraphmodStrategy"]


class _Launched(_environments.LightningEnvironment):
    """Ranks that exist already, as under `graphmod.launch`."""

    creates_processes_externally = True

    def world_size(self) -> int:
        return dist.get_world_size()

    def global_rank(self) -> int:
        return dist.get_rank()

    def teardown(self) -> None:
        """The environment's variables are not Lightning's to remove."""


def _never() -> bool:
    return False


def _spreading(method: Callable[..., Any]) -> Callable[..., Any]:
    def step(self: "GraphmodStrategy", *args: Any, **kwargs: Any) -> Any:
        with self._spreader.intercepting():
            return method(self, *args, **kwargs)

    return step


class GraphmodStrategy(pl.strategies.DDPStrategy):
    """Runs a `LightningModule` on all of the trainer's devices as it would run on one.

    A batch size means the whole batch. Each module that a step calls is planned at its first call, with the `options`
    of `graphmod.parallelize`, such as `strategy` and `memory`.
    """

    _spreader: Spreader

    def __init__(self, **options: Any) -> None:
        known = OPTIONS - {"devices", "weights"}
        launching = {name: options.pop(name) for name in ("timeout", "process_group_backend") if name in options}
        if unknown := sorted(options.keys() - known):
            raise PlanError(f"GraphmodStrategy has no option {unknown[0]!r}. It takes {', '.join(sorted(known))}.")
        super().__init__(cluster_environment=_Launched() if dist.is_initialized() else None, **launching)
        self._options = options

    def connect(self, model: Any) -> None:
        if not hasattr(self, "_spreader") or model is not self._spreader.root:
            self._spreader = Spreader(model, self._options, lambda: self.optimizers)
        super().connect(model)

    @property
    def plans(self) -> dict[str, Plan]:
        """Those made so far, by the path of their module. That of the `LightningModule` itself is `""`."""
        return self._spreader.plans

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    def setup(self, trainer: Any) -> None:
        module, world = self.lightning_module, current_world()
        assert world
        if world.device.type != self.root_device.type:
            raise PlanError(
                f"the ranks are on {world.device.type}, and the trainer on {self.root_device.type}.\n"
                f"  Pass accelerator={world.device.type!r} to it."
            )
        if any(each.is_meta for each in module.parameters()):
            raise PlanError(
                "the LightningModule has weights on the meta device.\n"
                "  In its configure_model, set self.net = graphmod.parallelize(net, example, weights=path)."
            )
        trainer._accelerator_connector.use_distributed_sampler = False
        for each in module.modules():
            if hasattr(each, "distributed_available_fn"):  # A metric of torchmetrics sees every sample on every rank.
                each.distributed_available_fn = _never
        pl.strategies.Strategy.setup(self, trainer)

    def model_to_device(self) -> None:
        self._spreader.prepare(self.root_device)

    def _setup_model(self, model: Any) -> Any:
        return model

    def on_train_start(self) -> None:
        self._spreader.begin_training()

    training_step = _spreading(pl.strategies.Strategy.training_step)
    validation_step = _spreading(pl.strategies.Strategy.validation_step)
    test_step = _spreading(pl.strategies.Strategy.test_step)
    predict_step = _spreading(pl.strategies.Strategy.predict_step)
    backward = _spreading(pl.strategies.Strategy.backward)  # It may repeat a call, under activation checkpointing.

    def block_backward_sync(self) -> Any:
        return self._spreader.accumulating()

    def process_dataloader(self, dataloader: Any) -> Any:
        batches.check_whole(dataloader)
        return dataloader

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return super().batch_to_device(batches.first_ranks_batch(batch, self.lightning_module), *args, **kwargs)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def all_gather(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = int(super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum"))
        return votes == self.world_size if all else votes > 0

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        for path in self.plans:
            extras = states.extra_states(self._spreader.models[self.lightning_module.get_submodule(path)])
            state |= {name: each for key, each in extras.items() if (name := f"{path}.{key}".lstrip(".")) in state}
        return state

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(states.gathered(checkpoint), *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            states.load_optimizer(optimizer, saved)

    def teardown(self) -> None:
        """The weights stay where they are, as no host need have room for all."""
        for each in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            each.teardown()
