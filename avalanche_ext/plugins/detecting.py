from avalanche_ext.errors import InputError
from avalanche_ext.parts.findings import ByLayer, Findings
from avalanche_ext.plugins.method import MethodPlugin


class DetectingPlugin(MethodPlugin):
    """A method that looks for similar tasks."""

    def similar_tasks(self, task: int) -> ByLayer:
        """By layer, the earlier tasks found similar when `task` began. Without labels, tasks count from 0."""
        found = self._parts.find(Findings).state["similar"]
        if task not in found:
            raise InputError(f"Task {task} has not been learnt. Finished tasks: {sorted(found) or 'none'}.")
        return {layer: list(tasks) for layer, tasks in found[task].items()}
