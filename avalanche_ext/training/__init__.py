"""Our loop, and how a method reaches the strategy that it trains in. Private."""
