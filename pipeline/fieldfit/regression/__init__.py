"""p(y|x) for more than two x, and for categorical columns.

`process` predicts the location of y with a Gaussian process. `scale` and `shape` model its
leave-one-out residuals, and `classifier` turns its predictions into class probabilities. `fit`
combines them into a `RegressionDistribution`.
"""
