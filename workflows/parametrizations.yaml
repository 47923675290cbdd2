# A Gaussian prior on four different fields, and so four different priors on the density.
# Only softmax has an evidence, so they are compared on held-out rows.
data: data/nyc_weather_2013.csv
y: wind_speed_mph
x: wind_direction_deg
periodic: {wind_direction_deg: [0, 360]}
bounds: {wind_speed_mph: [2.9, 45]}
outside: drop # calm hours, and one reading of 1,048 mph
grid: 48
frame: box
boundary: reflect
prior: {kind: matern, length: 0.4, smoothness: 1.5}
sweep:
  parametrization: [softmax, log, sqrt, direct]
  prior.amplitude: [0.3, 1, 3, 10, 30] # of ln P, √P or P, so each has its own best
folds: {blocks: 5}
output: results/parametrizations.zarr
