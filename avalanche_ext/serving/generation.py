"""The `generate` of a Hugging Face model under one task, or under the task that the router finds for each prompt."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from avalanche_ext.errors import InputError
from avalanche_ext.serving.fingerprints import made_up
from avalanche_ext.serving.finished import FinishedTasks


def generate(finished: FinishedTasks, task: int, *args: Any, **kwargs: Any) -> Any:
    def placed(value: Any) -> Any:
        return value.to(finished.store.device) if isinstance(value, Tensor) else value

    with finished.network(task) as model:
        if (own := getattr(model, "generate", None)) is None:
            raise InputError(f"{type(model).__name__} cannot generate. Call the module itself for its logits.")
        return own(*map(placed, args), **{key: placed(value) for key, value in kwargs.items()})


def generate_routed(finished: FinishedTasks, inputs: Tensor | None = None, **kwargs: Any) -> Any:
    labels = finished.store.labels
    if not labels:
        raise InputError("The file has no tasks, so nothing can be generated. Learn one first.")
    model = finished.outlines[labels[0]].model.model
    main = getattr(model, "main_input_name", "input_ids")
    if inputs is not None:
        kwargs[main] = inputs
    if not isinstance(kwargs.get(main), Tensor) or not len(kwargs[main]):
        raise InputError(f"Without {main} there is no prompt whose task could be found. Give a prompt, or the task.")
    count = len(kwargs[main])
    prompts = {key: value for key, value in kwargs.items() if isinstance(value, Tensor) and value.shape[:1] == (count,)}
    takes_mapping = isinstance(made_up(finished.outlines[labels[0]].inputs, finished.store.device), Mapping)
    rows: dict[int, list[int]] = {}
    for row in range(count):
        prompt = _without_padding({key: value[row : row + 1] for key, value in prompts.items()})
        likeliest = finished.task_probabilities(prompt if takes_mapping else prompt[main]).argmax()
        rows.setdefault(labels[int(likeliest)], []).append(row)
    if len(rows) == 1:
        return generate(finished, next(iter(rows)), **kwargs)

    config = kwargs.get("generation_config")
    settings = [kwargs, *(vars(each) for each in (config, getattr(model, "generation_config", None)) if each)]
    fills = (own.get(name) for name in ("pad_token_id", "eos_token_id") for own in settings)
    fill = next((int(torch.as_tensor(each).flatten()[0]) for each in fills if each is not None), 0)
    written: dict[int, Tensor] = {}
    for task, own in rows.items():
        tokens = generate(finished, task, **kwargs | {key: value[own] for key, value in prompts.items()})
        if not isinstance(tokens, Tensor):
            raise InputError("Prompts of several tasks can give only tokens. Pass one prompt at a time, or the task.")
        written |= dict(zip(own, tokens.chunk(len(own)), strict=True))  # A prompt may get several sequences.
    return pad_sequence([tokens for row in range(count) for tokens in written[row]], True, fill)


def _without_padding(prompt: dict[str, Tensor]) -> dict[str, Tensor]:
    """Padding on the left moves the tokens' positions, so a prompt's task would depend on its batch."""
    if (mask := prompt.get("attention_mask")) is None:
        return prompt
    return {key: value[:, mask[0].bool()] if value.shape[:2] == mask.shape else value for key, value in prompt.items()}
