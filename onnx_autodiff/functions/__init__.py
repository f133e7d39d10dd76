"""A model as a function that can be differentiated any number of times, for NumPy and the frameworks' bridges."""
