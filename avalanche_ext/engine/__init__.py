"""Takes a task from its start to stored bytes. It owns no training loop: a host drives it. Private."""
