"""Avalanche callbacks over the core, which the strategies put together. Private."""
