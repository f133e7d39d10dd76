"""Making a prepared source another function: of an inner value, of any batch, or in another float type."""
