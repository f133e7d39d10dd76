"""Reading a user's data, and turning it into the arrays that a model takes."""
