"""The settings of a fit, and the validation of users' values."""
