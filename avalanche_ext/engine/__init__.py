"""Takes a task from its start to stored bytes. Private.

The engine owns no training loop. hosts/hooks.py turns Avalanche's hooks into these steps of engine.py, and the engine
asks its questions back through the protocol in host.py.

1. Open. The task gets its `Classes`, which match its labels to other tasks'. The latest finished task is checked. The
   progress so far and the live model are noted, to undo a failure.
2. Begin. On the first task, one pass over a copy of the model gives each tensor its role. The parts then choose where
   the task starts. To measure other weights they use a `Trial`, which is a private copy of the model.
3. Step. The host runs its loop, and the parts shape the loss and constrain each step. hosts/dispatch.py sends any other
   task's rows through that task's own network.
4. Encode. Each part tells the task's `Draft` how its tensors are stored: shared, rounded or masked
   (store/encodings.py). The rest are copied. That makes a new `Store`, and the old one is never changed.
5. Commit. The task gets a copy of the module tree without values, and its logits on a made-up input. One assignment
   then publishes the new `FinishedTasks`, which is all that `predict` reads.

A task is committed or undone exactly once, and attempt.py holds how far it has come. A save is the published value and
the parts' `state`, written as one tree. A pickle of a strategy holds the same tree.
"""
