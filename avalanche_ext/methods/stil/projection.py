"""Eq. 6 and 7: steps that stay out of the bases B of earlier tasks' inputs. GPM uses them too.

    gradient ← gradient - gradient B Bᵀ     (Eq. 6)
    W ← W - η gradient                      (Eq. 7, by the user's optimizer)

So the shared W B Bᵀ never changes, and neither does the layer's output for an input that lies in B. A STIL task may
move in a part of B while it trains, but transfer.py takes that movement out of the shared weight when the task ends.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from avalanche_ext.core.devices import precise
from avalanche_ext.core.null_space import NullSpace
from avalanche_ext.core.tree import Values
from avalanche_ext.engine.part import Part, RoomWarning
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.inspection.layers import is_transposed
from avalanche_ext.inspection.roles import Role
from avalanche_ext.inspection.tensors import owner
from avalanche_ext.methods.stil.bases import Bases
from avalanche_ext.methods.stil.detector import SimilarTasks
from avalanche_ext.methods.stil.fast_projection import ProjectedInputs, inputs_are_cheaper

# A direction opens if its squared cosines with the nearest tasks' subspaces sum to more than this.
MIN_OVERLAP = 0.01


class ProjectedWeight:
    """One layer's weight, and the null space of B that it may move in."""

    def __init__(
        self, weight: nn.Parameter, start: Tensor, null_space: NullSpace, layer: nn.Module, by_gradient: bool
    ) -> None:
        self.weight, self.null_space, self.start = weight, null_space, start
        self.by_gradient, is_cheaper = by_gradient, inputs_are_cheaper(layer, null_space)
        self.inputs = ProjectedInputs(layer, null_space) if by_gradient and is_cheaper else None

    def before_backward(self) -> None:
        if self.inputs is not None:
            self.inputs.project_next_backward()

    def project_gradient(self) -> None:
        """Eq. 6."""
        is_done = self.inputs is not None and self.inputs.were_projected()
        if self.by_gradient and not is_done and self.weight.grad is not None:
            self.weight.grad.copy_(self.null_space.project(self.weight.grad))

    @torch.no_grad()
    def project_distance(self) -> None:
        """Projects the sum of the task's steps, since Adam, weight decay and penalties leave the null space."""
        torch.add(self.start, self.null_space.project(self.weight - self.start), out=self.weight)

    def release(self) -> None:
        if self.inputs is not None:
            self.inputs.release()


def split_basis(basis: Tensor, subspaces: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Orthonormal bases of the part of `basis` that `subspaces` reach, and of the rest."""
    if not subspaces or not basis.shape[-1]:
        return basis[..., :0], basis
    reach = precise(basis).mT @ precise(torch.cat(list(subspaces), dim=-1))
    overlaps, vectors = torch.linalg.eigh(reach @ reach.mT)
    vectors, reached = precise(basis) @ vectors, overlaps > MIN_OVERLAP
    counts = reached.sum(-1).tolist()  # for each group
    inside = (vectors * reached[:, None])[..., basis.shape[-1] - max(counts) :]
    rest = (vectors * ~reached[:, None])[..., : basis.shape[-1] - min(counts)]
    return inside.to(basis.dtype).to(basis.device), rest.to(basis.dtype).to(basis.device)


class OrthogonalSteps(Part):
    """Projects every step of every layer. Two things can leave a part of B unprotected.

    The task may move in the subspaces of the tasks that `detector` chose, and keeps that movement to itself.
    `opened[weight]` is that part of B. With `open_similar`, the bases that similar tasks added are not protected at
    all, so movement there reaches the shared weight.
    """

    roles, treatment = (Role.LAYER,), "projected"
    takes_thawed_tensors = True
    moves_finished_tasks = True  # B holds only the share ε of their inputs.

    def __init__(self, bases: Bases, detector: SimilarTasks | None = None, open_similar: bool = False) -> None:
        self.bases, self.detector, self.open_similar = bases, detector, open_similar
        self.projected: dict[str, ProjectedWeight] = {}
        self._room = RoomWarning("They no longer learn. Lower `energy`, or widen the model.")

    def begin(self, task: CurrentTask) -> None:
        for name in task.matrices(Role.LAYER, *[Role.HEAD] * task.returning) if self.bases.state["tasks"] else ():
            # A head of an unregistered type has no bases, and so must not move at all.
            has_bases = self.bases.protecting(name, task.label) is not None
            (self.starts if has_bases else self._frozen)[name] = task.tensors[name].detach().clone()
        self._is_sgd = is_sgd = type(task.optimizer) is torch.optim.SGD
        self._steps_leave_null_space = not is_sgd or any(group["weight_decay"] for group in task.optimizer.param_groups)

    def needs_our_loop(self, task: CurrentTask) -> str | None:
        return None

    def before_backward(self, task: CurrentTask) -> None:
        """Sets up the projection. The task's first step does that for all."""
        if self.starts and not self.projected:
            self.projected = {name: self._projected(task, name) for name in self.starts}
            fullness = self.bases.fullness(task.store)
            self._room.check(task.label, {name: share for name, share in fullness.items() if name not in self.opened})
        for weight in self.projected.values():
            weight.before_backward()

    def constrain_gradient(self, task: CurrentTask) -> None:
        for weight in self.projected.values():
            weight.project_gradient()

    def constrain_step(self, task: CurrentTask) -> None:
        if self._steps_leave_null_space or self._frozen:
            self._project_distances(task)

    def after_epoch(self, task: CurrentTask) -> None:
        self._project_distances(task)

    def finish(self, task: CurrentTask) -> None:
        if not task.step:  # Weights that were loaded had no backward pass.
            self.before_backward(task)
        self._project_distances(task)
        for weight in self.projected.values():
            weight.release()

    def encode(self, task: CurrentTask) -> None:
        for name in task.names(Role.LAYER):
            task.keep_shared(name, task.tensors[name])

    def release(self) -> None:
        for weight in self.projected.values():
            weight.release()
        self.projected = {}
        self.starts: Values = {}
        self.opened: Values = {}
        self._frozen: Values = {}

    def _projected(self, task: CurrentTask, name: str) -> ProjectedWeight:
        found, layer = self.detector, task.tensors.modules[owner(name)]
        unprotected = found.similar.get(owner(name), ()) if found and self.open_similar else ()
        protected = self.bases.protecting(name, task.label, without=unprotected)
        assert protected is not None
        chosen = found.chosen.get(owner(name), ()) if found else ()
        opened, closed = split_basis(protected, [self.bases.subspace(name, other) for other in chosen])
        if opened.numel():
            self.opened[name] = opened
        # With all of B closed, little of the gradient is left, and Adam would scale that up to a whole step along the
        # old inputs' unprotected rest. So there it sees the whole gradient, and its step is projected.
        by_gradient, null_space = self._is_sgd or name in self.opened, NullSpace(closed, is_transposed(layer))
        return ProjectedWeight(task.tensors.parameters[name], self.starts[name], null_space, layer, by_gradient)

    def _project_distances(self, task: CurrentTask) -> None:
        for weight in self.projected.values():
            weight.project_distance()
        task.tensors.assign(self._frozen)
