"""Back ends, which turn a differentiated graph into a model that one runtime accepts."""
