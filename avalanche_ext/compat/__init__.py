"""Every workaround for Avalanche 0.6, each with its reason. Nothing here patches Avalanche. Private."""
