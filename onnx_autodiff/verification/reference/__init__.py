"""A float64 interpreter for the source model. It only ever computes forward."""
