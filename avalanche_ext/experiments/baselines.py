"""Avalanche's own strategies on the loop that our strategies use, with what keeps them from running fixed.

Each describes itself as a method's plugin does. Its `preset` holds what the job sets unless the user does, and
`settable` limits its arguments to those that leave it the same baseline.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from avalanche import models, training
from avalanche.models import MultiTaskModule
from avalanche.models.packnet import PackNetModel, PackNetPlugin
from avalanche.training.plugins import AGEMPlugin, GEMPlugin, LwFPlugin, SynapticIntelligencePlugin
from avalanche.training.supervised.der import cycle
from scipy.optimize import nnls
from torch import Tensor, nn
from torch.utils.data import DataLoader

from avalanche_ext.core.devices import precise
from avalanche_ext.datasets.experiences import by_task, classes
from avalanche_ext.errors import DivergedError, InputError, require
from avalanche_ext.experiments.settings import Run
from avalanche_ext.hosts.loop import Loop
from avalanche_ext.inspection.nests import logits_of
from avalanche_ext.methods.one import ONE
from avalanche_ext.methods.plus.plus import STILPlus

GEM_RIDGE = 1e-3  # as in Avalanche


class WarmONE(ONE):
    title, preset, settable = "ONE, warm start", {"warm_start": True}, ("infer_task", "router_size")
    departures: Any = {}  # Its name says it.


class RoundedONE(STILPlus):
    title, paper, settable = "ONE, rounded", "osn-paper", ("task_bytes", "infer_task", "router_size")
    preset = {"forward_transfer": False, "head_from_means": False}


class Naive(Loop, training.Naive):
    """One network, with no protection."""


class Joint(Naive):
    """The job gives it all tasks at once."""


class EWC(Loop, training.EWC):
    preset = {"ewc_lambda": 100.0}
    search, departures = {"ewc_lambda": "1.0..1e5"}, {"ewc_lambda": [0], "mode": ["online"]}


class LwF(Loop, training.LwF):
    preset = {"alpha": 1.0, "temperature": 2.0}
    search, departures = {"alpha": "0.01..100.0", "temperature": "1.0..8.0"}, {"alpha": [0]}

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for index, plugin in enumerate(self.plugins):
            if type(plugin) is LwFPlugin:
                self.plugins[index] = AllClassesLwFPlugin(plugin.lwf.alpha, plugin.lwf.temperature)


class AllClassesLwFPlugin(LwFPlugin):
    """With one head, Avalanche distils only the classes filed under task 0. It also needs its older kind of dataset."""

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.lwf.expcount, self.lwf.prev_model = self.lwf.expcount + 1, copy.deepcopy(strategy.model)
        has_heads = isinstance(strategy.model, MultiTaskModule)
        for task, part in by_task(strategy.experience, expect_mixed=has_heads).items():
            self.lwf.prev_classes_by_task[task if has_heads else 0] |= set(classes(part))


class GEM(Loop, training.GEM):
    preset = {"patterns_per_exp": 200}
    search = {"memory_strength": "0.0..1.0"}

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for index, plugin in enumerate(self.plugins):
            if type(plugin) is GEMPlugin:
                self.plugins[index] = LeastSquaresGEMPlugin(plugin.patterns_per_experience, plugin.memory_strength)


class AGEM(Loop, training.AGEM):
    """Avalanche draws from the memory through a generator, which cannot be saved. Ours lasts for one epoch."""

    title, preset = "A-GEM", {"patterns_per_exp": 200}

    def __init__(self, *, model: nn.Module, **kwargs: Any) -> None:
        super().__init__(model=in_usual_layout(model), **kwargs)

    def training_epoch(self, **kwargs: Any) -> None:
        self._memory.buffer_dliter = iter(self._memory.buffer_dataloader) if self._memory.buffers else None
        super().training_epoch(**kwargs)
        self._memory.buffer_dliter = None

    def _after_training_exp(self, **kwargs: Any) -> None:
        # Avalanche fails once there are more tasks than samples in a batch.
        self._memory.sample_size = max(self._memory.sample_size, len(self._memory.buffers) + 1)
        super()._after_training_exp(**kwargs)
        self._memory.buffer_dliter = None

    @property
    def _memory(self) -> Any:
        return next(plugin for plugin in self.plugins if isinstance(plugin, AGEMPlugin))


class Replay(Loop, training.Replay):
    preset = {"mem_size": 200}


class SI(Loop, training.SynapticIntelligence):
    """On a CPU, Avalanche's records of earlier weights share memory with the weights, so its penalty is always 0."""

    preset = {"si_lambda": 100.0, "eps": 1e-3}  # Avalanche caps each weight's importance at 0.001.
    search, departures = {"si_lambda": "1.0..1e4"}, {"si_lambda": [0]}

    def _before_training_exp(self, **kwargs: Any) -> None:
        super()._before_training_exp(**kwargs)
        self._copy(lambda plugin: plugin.ewc_data[0])

    def _before_training_iteration(self, **kwargs: Any) -> None:
        super()._before_training_iteration(**kwargs)
        self._copy(lambda plugin: plugin.syn_data["old_theta"])

    def _copy(self, records_of: Callable[[Any], dict[str, Any]]) -> None:
        plugin = next(plugin for plugin in self.plugins if isinstance(plugin, SynapticIntelligencePlugin))
        for record in records_of(plugin).values():
            record.data = record.data.clone()


class MAS(Loop, training.MAS):
    search, departures = {"lambda_reg": "0.001..100.0"}, {"lambda_reg": [0]}


class DER(Loop, training.DER):
    preset = {"mem_size": 200, "heads": "one"}  # Avalanche's calls the model without a task.
    search = {"alpha": "0.03..3.0", "beta": "0.1..3.0"}

    def training_epoch(self, **kwargs: Any) -> None:
        """Avalanche draws from the buffer through a generator, which cannot be saved. Ours lasts for one epoch."""
        if len(buffer := self.storage_policy.buffer) >= self.batch_size_mem:
            self.replay_loader = cycle(DataLoader(buffer, self.batch_size_mem, shuffle=True, drop_last=True))
        super().training_epoch(**kwargs)
        self.replay_loader = None

    def _before_forward(self, **kwargs: Any) -> None:
        training.DER._before_forward(self, **kwargs)  # It adds the buffer's rows here, not in a plugin.


class PNN(Loop, training.PNNStrategy):
    needs_task_labels = True


class PackNet(Naive):
    """Avalanche's class of this name nests the list of plugins that it is given, and so runs none of them."""

    needs_task_labels, preset = True, {"prune_proportion": 0.75}
    search = {"prune_proportion": "0.5..0.95"}

    def __init__(self, *, prune_proportion: float, post_prune_epochs: int | None = None, **kwargs: Any) -> None:
        epochs = kwargs["train_epochs"]
        after = max(1, epochs // 3) if post_prune_epochs is None else post_prune_epochs
        require(0 < after < epochs, "epochs", epochs, f"over {after}, which PackNet trains for after pruning")
        kwargs["plugins"] = [_SameOptimizerPackNetPlugin(after, float(prune_proportion)), *kwargs["plugins"]]
        super().__init__(**kwargs)

    def optimizer_step(self) -> None:
        """Avalanche only zeroes the gradients of earlier tasks' weights, so weight decay would still move them."""
        decays = any(group["weight_decay"] for group in self.optimizer.param_groups)
        layers: list[Any] = [layer for layer in self.model.modules() if decays and hasattr(layer, "task_index")]
        before = [layer.wrappee.weight.detach().clone() for layer in layers]
        super().optimizer_step()
        for layer, weight in zip(layers, before, strict=True):
            live = layer.wrappee.weight.detach()
            live.copy_(weight.where(layer.task_index < layer.task_count, live))


class _SameOptimizerPackNetPlugin(PackNetPlugin):
    def before_training_exp(self, strategy: Any, *args: Any, **kwargs: Any) -> None:
        """Avalanche builds a new optimizer from the old one's defaults, which AdamW does not take."""
        strategy.optimizer.state.clear()


def in_usual_layout(model: nn.Module) -> nn.Module:
    """Our backbones' convolutions are stored channels last, where Avalanche's A-GEM fails and PackNet prunes a copy."""
    for weight in model.parameters():
        weight.data = weight.data.contiguous()
    return model


class LogitsOnly(nn.Module):
    """Avalanche's strategies expect a tensor, and a Hugging Face model returns an object that holds one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return logits_of(self.model(x))


def giving_logits(model: nn.Module) -> nn.Module:
    is_hugging_face = any(hasattr(module, "main_input_name") for module in model.modules())
    return LogitsOnly(model) if is_hugging_face and not isinstance(model, MultiTaskModule) else model


def _packed(run: Run, model: nn.Module) -> nn.Module:
    _require_labels(run)
    for layer in in_usual_layout(model).modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is None:  # Avalanche's needs one to freeze.
            layer.bias = nn.Parameter(torch.zeros(len(layer.weight)), requires_grad=False)
    try:
        return PackNetModel(model)
    except ValueError as error:
        raise InputError(f"packnet cannot use the model {run.model}: {error}. Choose another, or use wsn.") from None


def _progressive(run: Run, model: nn.Module) -> nn.Module:
    _require_labels(run)
    if run.model != "mlp":
        raise InputError(f"Avalanche's pnn has columns of dense layers only, not {run.model}. Use --model mlp.")
    *hidden, _ = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    return models.PNN(len(hidden), hidden[0].in_features, hidden[0].out_features)


def _require_labels(run: Run) -> None:
    if run.scenario != "task" or run.heads == "one":
        raise InputError(f"{run.strategy} needs task labels. Use --scenario task, with a head per task.")


SPECIAL_MODELS = {"packnet": _packed, "pnn": _progressive}


class LeastSquaresGEMPlugin(GEMPlugin):
    """Avalanche hard-codes the solver quadprog, which is GPL and not always installed."""

    def solve_quadprog(self, g: Tensor) -> Tensor:
        """Minimise ½vᵀPv + (Gg)ᵀv over v ≥ margin. With P = RᵀR that is a non-negative least squares in v - margin."""
        memories, gradient = precise(self.G), precise(g)
        gram = (memories @ memories.T).cpu().numpy() + GEM_RIDGE * np.eye(len(memories))
        linear = (memories @ gradient).cpu().numpy() + self.memory_strength * gram.sum(1)
        if not np.isfinite(linear).all():
            raise DivergedError("Training diverged: GEM's gradients are not finite. Lower the learning rate.")
        values, vectors = np.linalg.eigh(gram)  # Cholesky fails where large gradients swamp the ridge.
        roots = np.sqrt(values.clip(min=GEM_RIDGE))
        excess, _ = nnls(roots[:, None] * vectors.T, -(vectors.T @ linear) / roots)
        return (torch.from_numpy(excess + self.memory_strength).to(memories) @ memories + gradient).float().to(g.device)
