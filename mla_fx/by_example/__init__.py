"""`mla_fx.compile`: tracing by example, for code that reads and branches on index tensors."""
