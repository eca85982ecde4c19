"""The record behind `similar_tasks`."""

from avalanche_ext.parts.part import Part

ByLayer = dict[str, list[int]]


class Findings(Part):
    """`state["similar"][task][layer]` lists the earlier tasks that were found to be like a task when it began."""

    def forget(self, task: int) -> None:
        self.state["similar"] = {
            other: {layer: [found for found in tasks if found != task] for layer, tasks in by_layer.items()}
            for other, by_layer in self.state["similar"].items()
            if other != task
        }
