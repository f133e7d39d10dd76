"""The command line: it parses options and prints results."""
