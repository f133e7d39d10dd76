"""What turns a gradient model into a training step: losses, training mode and optimizers."""
