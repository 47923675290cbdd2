"""From rows and settings to a `FitResult`: model selection, the solve and averaging."""
