# One problem under each learning matrix. All four reach the same energy: compare `steps` and
# `seconds` in ff.open("workflows/results/learning_matrices.zarr").table().
data: data/nyc_weather_2013.csv
y: temperature_f
x: time.dayofyear
periodic: {time.dayofyear: [0.5, 365.5]}
bounds: {temperature_f: [5, 105]}
grid: 48
frame: box
boundary: reflect
prior: {kind: matern, length: 0.25, amplitude: 5, smoothness: 1.5}
sweep:
  solver: [newton, lbfgs, prior, gradient]
output: results/learning_matrices.zarr
