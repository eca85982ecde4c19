from avalanche_ext.errors import InputError
from avalanche_ext.parts.detector import ByLayer, SimilarTasks
from avalanche_ext.plugins.method import MethodPlugin


class DetectingPlugin(MethodPlugin):
    """A method with STIL's detector among its parts."""

    def similar_tasks(self, task: int) -> ByLayer:
        """By layer, the earlier tasks found similar when `task` began. Without labels, tasks count from 0."""
        found = self._parts.find(SimilarTasks).state["similar"]
        if task not in found:
            raise InputError(f"Task {task} has not been learnt. Finished tasks: {sorted(found) or 'none'}.")
        return {layer: list(tasks) for layer, tasks in found[task].items()}
