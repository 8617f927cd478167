"""The built-in fusion modules and the shipped models that use them."""
