"""What finished tasks leave behind, and the file that holds it. Private.

Format 4 is one safetensors file. Its metadata has `kind` ("avalanche-ext state"), `format`, and `sha256`, the hash of
the whole file with that field as 64 zeros. If there is a side file, `samples` is its hash. That has the same layout,
with each part's samples as its tree, and is called `NAME.samples.next` until the main file has been replaced.

The tensor `tree` is zlib-compressed JSON, in which {"items": [[key, value], ...]} is a mapping. {"tensor": [type,
start, shape]} and {"bytes": [...]} are slices of the flat tensor that is named after their type. The tree holds:

method, arguments, version  The method's name and arguments, and the version of the package that wrote it.
finished.store.tasks        Per task, the index in `nodes` of each tensor. `*` stands for the label in a head's name.
finished.store.nodes        Encodings, each a kind and its fields. {"node": index} refers to an earlier one.
finished.store.shared       The tensors that all tasks read.
finished.store.masks        `shapes`, and `groups` of up to eight `tasks` with each layer's masks as raw deflate. A byte
                            holds, from its lowest bit, the bits of as many whole weights as fit.
finished.history            Per finished experience, its task and the classes that the head grew for.
finished.tasks              Per task, the form of its `inputs` and `targets`, and the plain `attributes` that differ
                            from the model's as built. Also its `name`, its `classes` and the model's own `names` for
                            them, each of which may be null.
finished.attributes         Those attributes' first values.
finished.labels_used        New tasks get no number under this one.
finished.checks             Per task, 16 of its logits on a made-up input.
finished.router             Null, or how the router's `features` are computed, and per task the `columns` of its
                            discriminant, with the weight of its network.
frozen                      If frozen weights are left out, a checksum of each. Elsewhere in the tree, a NUL, "frozen "
                            and its name stand for it.
training                    Null if only for inference. Else the `seed`, the `plan` (roles, order of calls, initial
                            tensors, the model's own class names), each of the `parts`' state by name, the `schedule`,
                            and task 0's `unused_head`.

The encodings, with their fields:

Exact(tensor)                             That tensor.
Shared(name)                              The shared tensor.
Rounded(parent, shape, type, packed, by)  The parent, if any, plus step × levels, made by the task `by`. `packed` is a
                                          little-endian float32 step, then int8 levels as raw deflate.
Sum(one, other)                           The sum of two encodings.
Masked(dense, base, task, name)           `dense` inside the task's mask, and `base` or zero outside.
Anchored(W, U, Y, is_transposed)          W + (Y - W U) U⁺. U is int8 of shape (groups, inputs, r), and its columns are
                                          scaled to length 1 when read. Y is float16 of shape (groups, outputs, r).
"""
