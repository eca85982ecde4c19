"""The strategies. `arguments.py` declares what each takes."""

from avalanche_ext.plugins.detecting import DetectingPlugin
from avalanche_ext.plugins.masking import OSNPlugin, OSNPlusPlugin, WSNPlugin
from avalanche_ext.plugins.projecting import GPMPlugin, STILPlugin
from avalanche_ext.plugins.separate import ONEPlugin, STILPlusPlugin
from avalanche_ext.strategies.base import ContinualStrategy


class _Detecting(ContinualStrategy):
    method: DetectingPlugin

    def similar_tasks(self, task: int) -> dict[str, list[int]]:
        """By layer, the earlier tasks found similar when `task` began. Without labels, tasks count from 0."""
        return self.method.similar_tasks(task)


class _Masking(ContinualStrategy):
    method: WSNPlugin

    def capacity(self) -> float:
        """OSN's CAP: the frozen weights and the coded masks, over all float32 weights."""
        return self.method.capacity()


class STIL(_Detecting):
    """Each task owns an orthogonal weight subspace, and similar tasks help each other."""

    plugin_type = STILPlugin


class OSN(_Masking):
    """Sparse subnetworks whose shared weights learn in the old tasks' null space (Hu et al., 2024)."""

    plugin_type = OSNPlugin


class STILPlus(_Detecting):
    """Our extension of STIL: a task stores a rounded change from the earlier task that helps it most."""

    plugin_type = STILPlusPlugin


class OSNPlus(ContinualStrategy):
    """Our extension of OSN: a task stores its mask, and its own rounded values of the weights that it shares."""

    plugin_type = OSNPlusPlugin


class GPM(ContinualStrategy):
    """Gradient Projection Memory (Saha, Garg and Roy, 2021): steps stay out of earlier tasks' input subspaces."""

    plugin_type = GPMPlugin


class WSN(_Masking):
    """Winning Subnetworks (Kang et al., 2022): a learnt mask per task, and weights that freeze once used."""

    plugin_type = WSNPlugin


class ONE(ContinualStrategy):
    """A separate network per task."""

    plugin_type = ONEPlugin
