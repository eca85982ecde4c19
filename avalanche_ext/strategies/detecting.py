from avalanche_ext.errors import InputError
from avalanche_ext.plugins.base import find_plugin
from avalanche_ext.plugins.detector import SimilarTasks
from avalanche_ext.strategies.base import ContinualStrategy


class DetectingStrategy(ContinualStrategy):
    """A strategy with STIL's detector among its plugins."""

    def similar_tasks(self, task: int) -> dict[str, list[int]]:
        """By layer, the earlier tasks found similar when `task` began. Without labels, tasks count from 0."""
        found = self._similar()
        if task not in found:
            raise InputError(f"Task {task} has not been learnt. Finished tasks: {sorted(found) or 'none'}.")
        return {layer: list(tasks) for layer, tasks in found[task].items()}

    def _similar(self) -> dict[int, dict[str, list[int]]]:
        return find_plugin(self.method_plugins, SimilarTasks).state["similar"]
