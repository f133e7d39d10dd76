"""Reverse mode over graphs. What each operator means comes from the rule table."""
