"""From a published model and raw data to a tuned model, by way of `grad`, `fit` and `export`."""
